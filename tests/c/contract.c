// Holds libanekit to its header, misuse included. test_c_library.py makes the models, and runs one part at a time.
//
// Usage: contract PART DEVICE MODEL [FILE]

#include <anekit.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define HOLDS(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define OK(call) HOLDS((call) == ANEKIT_OK)
#define GIVES(call, status, words) HOLDS((call) == (status) && strstr(anekit_last_error(), words))
#define REFUSED(call, words) GIVES(call, ANEKIT_ERROR_INPUT, words)

#define NOT_UTF8 "caf\xE9"
#define THREADS 4
// What macOS gives any thread but the main one.
#define STACK (512 << 10)

static const char *device, *source, *file;
static anekit_model *model;

static void fail(int line, const char *condition) {
    fprintf(stderr, "line %d: %s\nthe last error: %s\n", line, condition, anekit_last_error());
    abort();
}

static anekit_options *option(const char *name, const char *value) {
    anekit_options *options;
    OK(anekit_options_new(&options));
    OK(anekit_options_set(options, name, value));
    return options;
}

static void load_with(anekit_kind kind, anekit_event_callback on_event, void *context) {
    anekit_options *options = option("device", device);
    OK(anekit_options_set(options, "placement", "engine"));
    OK(anekit_options_on_event(options, on_event, context));
    OK(anekit_load(kind, source, options, &model));
    anekit_options_free(options);
}

static void load(anekit_kind kind) { load_with(kind, NULL, NULL); }

static void check_where_it_ran(void) {
    const char *name;
    double fraction;
    OK(anekit_device(model, &name));
    OK(anekit_engine_mac_fraction(model, &fraction));
    HOLDS(!strcmp(name, device) && (strcmp(device, "cpu") ? fraction > 0.9 : fraction == 0));
}

static void in_threads(size_t count, void *(*work)(void *)) {
    pthread_t threads[THREADS];
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK);
    for (size_t i = 0; i < count; i++) HOLDS(!pthread_create(&threads[i], &attributes, work, (void *)i));
    for (size_t i = 0; i < count; i++) pthread_join(threads[i], NULL);
    pthread_attr_destroy(&attributes);
}

// Options and loading. The model is a graph.

static void options(void) {
    HOLDS(!strcmp(anekit_version(), ANEKIT_VERSION) && !strcmp(anekit_last_error(), ""));
    anekit_options *options = option("device", "cpu");
    REFUSED(anekit_options_new(NULL), "`options` is null");
    REFUSED(anekit_options_set(NULL, "device", "cpu"), "`options` is null");
    REFUSED(anekit_options_set(options, NULL, "cpu"), "`name` is null");
    REFUSED(anekit_options_set(options, "device", NULL), "`value` is null");
    REFUSED(anekit_options_set(options, NOT_UTF8, "cpu"), "`name` is not UTF-8 from byte 3");
    REFUSED(anekit_options_set(options, "prompt", NOT_UTF8), "`value` is not UTF-8");
    REFUSED(anekit_options_set(options, "devise", "cpu"), "no option `devise`; use one of adapter,");
    REFUSED(anekit_options_set(options, "device", "gpu"), "use one of auto, ane, sim, cpu");
    REFUSED(anekit_options_set(options, "threads", "-1"), "whole number");
    REFUSED(anekit_options_set(options, "temperature", "0,5"), "decimal point");
    REFUSED(anekit_options_set(options, "schema", "{"), "schema");
    REFUSED(anekit_options_on_event(NULL, NULL, NULL), "`options` is null");
    anekit_cancel(NULL);
    anekit_options_free(NULL);
    anekit_free(NULL);

    model = (anekit_model *)options;
    REFUSED(anekit_load(ANEKIT_GRAPH, NULL, options, &model), "`source` is null");
    HOLDS(model == NULL);
    REFUSED(anekit_load(ANEKIT_GRAPH, source, options, NULL), "`model` is null");
    REFUSED(anekit_load(0, source, options, &model), "no kind 0");
    REFUSED(anekit_load(ANEKIT_GRAPH, "/no/" NOT_UTF8 ".onnx", options, &model), "cannot open");
    REFUSED(anekit_load(ANEKIT_LANGUAGE_MODEL, source, options, &model), "not a language model");
    OK(anekit_options_set(options, "threads", "0"));
    REFUSED(anekit_load(ANEKIT_GRAPH, source, options, &model), "`threads` must be from 1");
    OK(anekit_options_set(options, "threads", "1"));
    OK(anekit_options_set(options, "device", "ane"));
    GIVES(anekit_load(ANEKIT_GRAPH, source, options, &model), ANEKIT_ERROR_SYSTEM, "use `device=cpu`");
    OK(anekit_options_set(options, "top_k", "3"));
    REFUSED(anekit_load(ANEKIT_GRAPH, source, options, &model), "`top_k` does not apply to anekit_load");
    anekit_options_free(options);

    OK(anekit_load(ANEKIT_GRAPH, source, NULL, &model));
    size_t count;
    const anekit_tensor *ports;
    REFUSED(anekit_dimensions(model, &count), "loaded as ANEKIT_EMBEDDER");
    REFUSED(anekit_inputs(NULL, &ports, &count), "`model` is null");
    REFUSED(anekit_inputs(model, NULL, &count), "`tensors` is null");
    REFUSED(anekit_outputs(model, &ports, NULL), "`count` is null");
    REFUSED(anekit_device(model, NULL), "`device` is null");
    REFUSED(anekit_engine_mac_fraction(model, NULL), "`fraction` is null");
    REFUSED(anekit_reset(NULL), "`model` is null");
}

// A graph that takes `x`, of any number of rows of 4. It gives `y`, which is twice that, and `y_same`.

static anekit_tensor rows(float *numbers, size_t count) {
    size_t size = count * 4 * sizeof(float);
    return (anekit_tensor){"x", ANEKIT_FLOAT32, 2, {(int64_t)count, 4}, numbers, size, 0};
}

static anekit_tensor room(const char *name, void *data, size_t capacity) {
    return (anekit_tensor){.name = name, .data = data, .capacity = capacity};
}

static void *run_often(void *index) {
    for (int call = 0; call < 25; call++) {
        float x[8] = {(float)(size_t)index, 1, 2, 3, 4, 5, 6, (float)(call % 8)}, y[8];
        size_t count = 1 + call % 2;
        anekit_tensor input = rows(x, count), output = room("y", y, sizeof y);
        OK(anekit_run(model, &input, 1, &output, 1));
        HOLDS(output.size == input.size);
        for (size_t i = 0; i < 4 * count; i++) HOLDS(y[i] == 2 * x[i]);

        char name[] = {'a' + (char)(size_t)index, '?', 0};
        output.name = name;
        REFUSED(anekit_run(model, &input, 1, &output, 1), name);
    }
    return NULL;
}

static void graph(void) {
    load(ANEKIT_GRAPH);
    const anekit_tensor *ports;
    size_t count;
    OK(anekit_outputs(model, &ports, &count));
    HOLDS(count == 2 && !strcmp(ports[1].name, "y_same"));
    OK(anekit_inputs(model, &ports, &count));
    HOLDS(count == 1 && !strcmp(ports->name, "x") && ports->dtype == ANEKIT_FLOAT32 && ports->size == 0);
    HOLDS(ports->rank == 2 && ports->shape[0] == -1 && ports->shape[1] == 4);

    float x[8] = {1, 2, 3, 4, 5, 6, 7, 8}, y[8] = {0};
    const anekit_tensor input = rows(x, 2);
    anekit_tensor output = room("y", y, sizeof y - 1), bad;
    GIVES(anekit_run(model, &input, 1, &output, 1), ANEKIT_ERROR_CAPACITY, "`y` takes 32 bytes");
    HOLDS(y[0] == 0 && output.size == 32 && output.rank == 2 && output.shape[0] == 2);
    output.capacity = sizeof y;
    OK(anekit_run(model, &input, 1, &output, 1));
    HOLDS(y[7] == 16 && output.dtype == ANEKIT_FLOAT32);
    check_where_it_ran();

#define BAD_INPUT(change, words) (bad = input, bad.change, REFUSED(anekit_run(model, &bad, 1, &output, 1), words))
#define BAD_OUTPUT(change, words) (bad = output, bad.change, REFUSED(anekit_run(model, &input, 1, &bad, 1), words))
    BAD_INPUT(size = 31, "takes 32 bytes, but its `size` is 31");
    BAD_INPUT(size = 64, "takes 32 bytes");
    BAD_INPUT(data = NULL, "input `x`: `data` is null");
    BAD_INPUT(dtype = 8, "no dtype 8");
    BAD_INPUT(dtype = (bad.size = 8, ANEKIT_BOOL), "a bool must be the byte 0 or 1");
    BAD_INPUT(rank = 17, "its rank is 17");
    BAD_INPUT(rank = -1, "its rank is -1");
    BAD_INPUT(shape[0] = -1, "give each flexible axis its extent");
    BAD_INPUT(shape[0] = INT64_MAX, "too large");
    BAD_INPUT(shape[1] = (bad.shape[0] = 4, 2), "cannot have the shape [4, 2]");
    BAD_INPUT(name = "z", "no input `z`");
    BAD_INPUT(name = NOT_UTF8, "`inputs[0].name` is not UTF-8");
    BAD_OUTPUT(data = NULL, "output `y`: `data` is null");
    BAD_OUTPUT(capacity = SIZE_MAX, "cannot have");
    BAD_OUTPUT(dtype = 99, "no dtype 99");
    BAD_OUTPUT(name = "z", "its outputs are y, y_same");
    REFUSED(anekit_run(NULL, &input, 1, &output, 1), "`model` is null");
    REFUSED(anekit_run(model, NULL, 1, &output, 1), "`inputs` is null");
    REFUSED(anekit_run(model, NULL, 0, &output, 1), "input `x` (fp32 [?, 4]) is missing");
    REFUSED(anekit_run(model, &input, SIZE_MAX, &output, 1), "`inputs` cannot have");
    REFUSED(anekit_run(model, &input, 1, NULL, 1), "`outputs` is null");

    // Other types than the model's, in memory that is not aligned for them.
    char odd[1 + 4 * sizeof(int16_t)];
    memcpy(odd + 1, (int16_t[]){1, -2, 3, 100}, sizeof odd - 1);
    int32_t doubled[4];
    anekit_tensor shorts = {NULL, ANEKIT_INT16, 2, {1, 4}, odd + 1, sizeof odd - 1, 0};
    anekit_tensor integers = {.dtype = ANEKIT_INT32, .data = doubled, .capacity = sizeof doubled};
    OK(anekit_run(model, &shorts, 1, &integers, 1));
    HOLDS(doubled[1] == -4 && doubled[3] == 200);
    integers.dtype = ANEKIT_INT8;
    REFUSED(anekit_run(model, &shorts, 1, &integers, 1), "200, which int8 cannot represent");

    anekit_tensor nothing = rows(NULL, 0), none = room("y", NULL, 0);
    OK(anekit_run(model, &nothing, 1, &none, 1));
    HOLDS(none.rank == 2 && none.shape[0] == 0);

    // The CPU reads an input of this size where it lies, and here the first output overwrites it.
    static float large[4096 * 4], same[4096 * 4];
    for (int i = 0; i < 4096 * 4; i++) large[i] = (float)(i % 9);
    anekit_tensor many = rows(large, 4096);
    anekit_tensor both[] = {room("y", large, sizeof large), room("y_same", same, sizeof same)};
    OK(anekit_run(model, &many, 1, both, 2));
    for (int i = 0; i < 4096 * 4; i++) HOLDS(large[i] == 2 * (i % 9) && same[i] == i % 9);

    in_threads(THREADS, run_often);
}

// A graph that gives the sum of its inputs so far.

static void states(void) {
    load(ANEKIT_GRAPH);
    float x[2] = {1, 2}, sum[2];
    anekit_tensor input = {NULL, ANEKIT_FLOAT32, 2, {1, 2}, x, sizeof x, 0};
    anekit_tensor output = {.dtype = ANEKIT_FLOAT32, .data = sum, .capacity = sizeof sum}, cramped = {0};
    OK(anekit_run(model, &input, 1, &output, 1));
    GIVES(anekit_run(model, &input, 1, &cramped, 1), ANEKIT_ERROR_CAPACITY, "takes 4 bytes");
    OK(anekit_run(model, &input, 1, &output, 1));
    HOLDS(sum[0] == 2 && sum[1] == 4);
    OK(anekit_reset(model));
    OK(anekit_run(model, &input, 1, &output, 1));
    HOLDS(sum[0] == 1 && sum[1] == 2);
}

// A graph that adds an offset to `x` and takes it away again, which fp16 cannot do for a large one.

static void count_events(const anekit_event *event, void *counts) {
    const char *name;
    if (model) REFUSED(anekit_device(model, &name), "a callback cannot use the model");
    HOLDS(event->text[0] && event->done <= event->total);
    ((int *)counts)[event->kind]++;
}

static void inaccurate(void) {
    int counts[5] = {0};
    load_with(ANEKIT_GRAPH, count_events, counts);
    float x[4] = {0.1f, 0.7f, -0.4f, 1.3f}, offset = 30000, y[4] = {NAN};
    anekit_tensor inputs[] = {rows(x, 1), {"offset", ANEKIT_FLOAT32, 1, {1}, &offset, sizeof offset, 0}};
    anekit_tensor output = room("y", y, sizeof y);
    for (int call = 0; call < 2; call++) {
        GIVES(anekit_run(model, inputs, 2, &output, 1), ANEKIT_INACCURATE, "sub `y`; drop `placement=engine`");
    }
    HOLDS(isfinite(y[0]) && counts[ANEKIT_EVENT_WARNING] == 1 && counts[ANEKIT_EVENT_PROGRESS] > 0);
}

// A language model.

typedef struct {
    char text[4096];
    size_t size;
    int pieces;
    // What the callback does at its second piece.
    enum { NOTHING, STOP, CANCEL, REENTER, FREE } deed;
    anekit_options *options;
} Answer;

static const anekit_message QUESTION = {NULL, "Why is the sky blue?"};
static Answer expected;

static int on_text(const char *text, size_t size, void *context) {
    Answer *answer = context;
    HOLDS(text[size] == 0 && answer->size + size < sizeof answer->text);
    memcpy(answer->text + answer->size, text, size);
    answer->size += size;
    if (++answer->pieces != 2) return 0;
    if (answer->deed == CANCEL) anekit_cancel(answer->options);
    if (answer->deed == REENTER) {
        REFUSED(anekit_generate(model, &QUESTION, 1, NULL, on_text, NULL, NULL), "a callback cannot use the model");
    }
    if (answer->deed == FREE) {
        anekit_free(model);
        model = NULL;
    }
    return answer->deed == STOP;
}

static anekit_status ask(Answer *answer, anekit_finish *finish) {
    answer->options = option("temperature", "0");
    OK(anekit_options_set(answer->options, "max_tokens", "12"));
    anekit_status status = anekit_generate(model, &QUESTION, 1, answer->options, on_text, answer, finish);
    anekit_options_free(answer->options);
    return status;
}

static void check_answer(Answer answer) {
    OK(ask(&answer, NULL));
    HOLDS(answer.size == expected.size && !memcmp(answer.text, expected.text, answer.size));
}

static void *ask_again(void *index) {
    check_answer((Answer){0});
    return index;
}

static void language(void) {
    load(ANEKIT_LANGUAGE_MODEL);
    check_where_it_ran();
    anekit_finish finish = 0;
    OK(ask(&expected, &finish));
    HOLDS(finish == ANEKIT_FINISH_MAX_TOKENS && expected.pieces > 4);
    in_threads(THREADS, ask_again);

    Answer stopped = {.deed = STOP}, cancelled = {.deed = CANCEL}, answer = {0};
    GIVES(ask(&stopped, NULL), ANEKIT_CANCELLED, "cancelled");
    GIVES(ask(&cancelled, NULL), ANEKIT_CANCELLED, "cancelled");
    HOLDS(stopped.pieces == 2 && cancelled.pieces < expected.pieces);

    anekit_options *options = option("schema", "{\"const\": \"blue\"}");
    OK(anekit_generate(model, &(anekit_message){"user", "Which?"}, 1, options, on_text, &answer, &finish));
    HOLDS(!strcmp(answer.text, "\"blue\"") && finish == ANEKIT_FINISH_END);
    OK(anekit_options_set(options, "temperature", "-1"));
    REFUSED(anekit_generate(model, &QUESTION, 1, options, on_text, &answer, NULL), "`temperature`");
    OK(anekit_options_on_event(options, count_events, NULL));
    REFUSED(anekit_generate(model, &QUESTION, 1, options, on_text, &answer, NULL), "the callback for events");
    OK(anekit_options_set(options, "device", "cpu"));
    REFUSED(anekit_generate(model, &QUESTION, 1, options, on_text, &answer, NULL), "`device` does not apply");
    anekit_options_free(options);

#define BAD_MESSAGES(words, count, ...) \
    REFUSED(anekit_generate(model, (anekit_message[]){__VA_ARGS__}, count, NULL, on_text, NULL, NULL), words)
    BAD_MESSAGES("there are no messages", 0, QUESTION);
    BAD_MESSAGES("`messages[0].content` is null", 1, {"user", NULL});
    BAD_MESSAGES("`messages[1].content` is not UTF-8", 2, {"system", ""}, {"user", NOT_UTF8});
    BAD_MESSAGES("`messages[0].role` is null", 2, QUESTION, QUESTION);
    BAD_MESSAGES("the prompt is empty", 1, {NULL, ""});
    REFUSED(anekit_generate(NULL, &QUESTION, 1, NULL, on_text, NULL, NULL), "`model` is null");
    REFUSED(anekit_generate(model, NULL, 1, NULL, on_text, NULL, NULL), "`messages` is null");
    REFUSED(anekit_generate(model, &QUESTION, 1, NULL, NULL, NULL, NULL), "`on_text` is null");
    REFUSED(anekit_run(model, NULL, 0, NULL, 0), "loaded as ANEKIT_GRAPH");

    check_answer((Answer){.deed = REENTER});
    check_answer((Answer){.deed = FREE});
}

// An encoder.

enum { TEXTS = 70, DIMENSIONS = 16 };
static const char *texts[TEXTS];
static float alone[3][DIMENSIONS];

static void *embed_all(void *index) {
    float vectors[TEXTS][DIMENSIONS];
    OK(anekit_embed(model, texts, TEXTS, NULL, *vectors, TEXTS * DIMENSIONS));
    for (int text = 0; text < TEXTS; text++) {
        for (int i = 0; i < DIMENSIONS; i++) HOLDS(fabsf(vectors[text][i] - alone[text % 3][i]) < 0.01f);
    }
    return index;
}

static void count_cuts(const anekit_event *event, void *cuts) { *(int *)cuts += !!strstr(event->text, "are cut"); }

static void embedder(void) {
    int cuts = 0;
    load_with(ANEKIT_EMBEDDER, count_cuts, &cuts);
    size_t dimensions;
    OK(anekit_dimensions(model, &dimensions));
    HOLDS(dimensions == DIMENSIONS);
    const char *three[] = {"air scatters light", "", "the sky"};
    for (int text = 0; text < 3; text++) OK(anekit_embed(model, three + text, 1, NULL, alone[text], DIMENSIONS));
    check_where_it_ran();
    for (int text = 0; text < TEXTS; text++) texts[text] = three[text % 3];
    in_threads(2, embed_all);

    float vector[DIMENSIONS];
    char long_text[200] = {0};
    for (int i = 0; i < 199; i++) long_text[i] = i % 2 ? ' ' : 'a';
    HOLDS(cuts == 0);
    OK(anekit_embed(model, &(const char *){long_text}, 1, NULL, vector, DIMENSIONS));
    HOLDS(cuts == 1);

    OK(anekit_embed(model, NULL, 0, NULL, NULL, 0));
    GIVES(anekit_embed(model, texts, 2, NULL, vector, DIMENSIONS), ANEKIT_ERROR_CAPACITY, "take 32 floats");
    REFUSED(anekit_embed(model, texts, 1, NULL, NULL, DIMENSIONS), "`vectors` is null");
    REFUSED(anekit_embed(model, NULL, 1, NULL, vector, DIMENSIONS), "`texts` is null");
    REFUSED(anekit_embed(model, &(const char *){NULL}, 1, NULL, vector, DIMENSIONS), "`texts[0]` is null");
    REFUSED(anekit_embed(model, &(const char *){NOT_UTF8}, 1, NULL, vector, DIMENSIONS), "not UTF-8");
    anekit_options *options;
    anekit_model *seeded;
    options = option("seed", "1");
    REFUSED(anekit_load(ANEKIT_EMBEDDER, source, options, &seeded), "`seed` does not apply");
    anekit_options_free(options);
    OK(anekit_options_new(&options));
    anekit_cancel(options);
    GIVES(anekit_embed(model, texts, 1, options, vector, DIMENSIONS), ANEKIT_CANCELLED, "cancelled");
    anekit_options_free(options);
}

// A speech model, and a WAV file of 16-bit samples at 16 kHz.

static float samples[48000];
static size_t sample_count;
static char heard[4096];

static int on_segment(const anekit_segment *segment, void *text) {
    if (!text) return 1;
    HOLDS(segment->start < segment->end && strlen(segment->language) == 2);
    strcat(text, segment->text);
    return 0;
}

static void *transcribe_again(void *index) {
    char text[sizeof heard] = "";
    OK(anekit_transcribe(model, samples, sample_count, 16000, NULL, on_segment, text));
    HOLDS(!strcmp(text, heard));
    return index;
}

static void speech(void) {
    FILE *wav = fopen(file, "rb");
    fseek(wav, 44, SEEK_SET);
    for (int16_t sample; fread(&sample, 2, 1, wav);) samples[sample_count++] = sample / 32768.0f;
    fclose(wav);

    load(ANEKIT_TRANSCRIBER);
    OK(anekit_transcribe_file(model, file, NULL, on_segment, heard));
    HOLDS(heard[0]);
    check_where_it_ran();
    in_threads(2, transcribe_again);

    GIVES(anekit_transcribe_file(model, file, NULL, on_segment, NULL), ANEKIT_CANCELLED, "cancelled");
    REFUSED(anekit_transcribe_file(NULL, file, NULL, on_segment, NULL), "`model` is null");
    REFUSED(anekit_transcribe_file(model, NULL, NULL, on_segment, NULL), "`file` is null");
    REFUSED(anekit_transcribe_file(model, "/no/" NOT_UTF8, NULL, on_segment, NULL), "cannot read");
    REFUSED(anekit_transcribe_file(model, file, NULL, NULL, NULL), "`on_segment` is null");
    REFUSED(anekit_transcribe(model, NULL, 1, 16000, NULL, on_segment, NULL), "`samples` is null");
    REFUSED(anekit_transcribe(model, samples, 0, 16000, NULL, on_segment, NULL), "no samples");
    REFUSED(anekit_transcribe(model, samples, (size_t)-5, 16000, NULL, on_segment, NULL), "cannot have");
    REFUSED(anekit_transcribe(model, samples, sample_count, 0, NULL, on_segment, NULL), "rate");
    anekit_options *options = option("language", "Klingon");
    REFUSED(anekit_transcribe_file(model, file, options, on_segment, NULL), "Klingon");
    anekit_options_free(options);
}

static const char *part;

static void *run_part(void *index) {
    const struct {
        const char *name;
        void (*run)(void);
    } parts[] = {
        {"options", options},   {"graph", graph},       {"states", states}, {"inaccurate", inaccurate},
        {"language", language}, {"embedder", embedder}, {"speech", speech},
    };
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) {
        if (strcmp(parts[i].name, part)) continue;
        parts[i].run();
        printf("%s holds\n", part);
    }
    anekit_free(model);
    return index;
}

int main(int argc, char **argv) {
    HOLDS(argc >= 4);
    part = argv[1];
    device = argv[2];
    source = argv[3];
    file = argv[4];
    in_threads(1, run_part);
    return 0;
}
