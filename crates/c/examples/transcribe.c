// Prints what is said in a sound file, a segment a line.
//
//     cc transcribe.c $(pkg-config --cflags --libs anekit) -o transcribe && ./transcribe openai/whisper-base talk.mp3

#include <anekit.h>
#include <stdio.h>
#include <stdlib.h>

static void check(anekit_status status) {
    if (status == ANEKIT_OK) return;
    fprintf(stderr, "%s\n", anekit_last_error());
    if (status != ANEKIT_INACCURATE) exit(1);
}

static int on_segment(const anekit_segment *segment, void *context) {
    (void)context;
    printf("[%.2f to %.2f, %s] %s\n", segment->start, segment->end, segment->language, segment->text);
    return 0;
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fprintf(stderr, "usage: transcribe MODEL FILE [DEVICE]\n");
        return 2;
    }
    anekit_options *options;
    anekit_model *model;
    check(anekit_options_new(&options));
    if (argc > 3) check(anekit_options_set(options, "device", argv[3]));
    check(anekit_load(ANEKIT_TRANSCRIBER, argv[1], options, &model));
    anekit_options_free(options);

    check(anekit_transcribe_file(model, argv[2], NULL, on_segment, NULL));
    anekit_free(model);
    return 0;
}
