// Streams a language model's answer. Ctrl-C cancels it.
//
//     cc generate.c $(pkg-config --cflags --libs anekit) -o generate
//     ./generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"

#include <anekit.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

static anekit_options *sampling;

static void check(anekit_status status) {
    if (status == ANEKIT_OK) return;
    fprintf(stderr, "%s\n", anekit_last_error());
    if (status != ANEKIT_INACCURATE && status != ANEKIT_CANCELLED) exit(1);
}

static void on_interrupt(int number) {
    (void)number;
    anekit_cancel(sampling);
}

static void on_event(const anekit_event *event, void *context) {
    (void)context;
    if (event->kind == ANEKIT_EVENT_NOTE) fprintf(stderr, "note: %s\n", event->text);
}

static int on_text(const char *text, size_t size, void *file) {
    fwrite(text, 1, size, file);
    return fflush(file);
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fprintf(stderr, "usage: generate MODEL QUESTION [DEVICE]\n");
        return 2;
    }
    anekit_options *loading;
    anekit_model *model;
    check(anekit_options_new(&loading));
    check(anekit_options_on_event(loading, on_event, NULL));
    if (argc > 3) check(anekit_options_set(loading, "device", argv[3]));
    check(anekit_load(ANEKIT_LANGUAGE_MODEL, argv[1], loading, &model));
    anekit_options_free(loading);

    check(anekit_options_new(&sampling));
    check(anekit_options_set(sampling, "temperature", "0"));
    check(anekit_options_set(sampling, "max_tokens", "32"));
    anekit_message question = {"user", argv[2]};
    signal(SIGINT, on_interrupt);
    check(anekit_generate(model, &question, 1, sampling, on_text, stdout, NULL));
    signal(SIGINT, SIG_DFL);
    putchar('\n');

    anekit_options_free(sampling);
    anekit_free(model);
    return 0;
}
