// Runs a graph on made-up inputs, and prints its first output.
//
//     cc run.c $(pkg-config --cflags --libs anekit) -o run && ./run model.onnx sim

#include <anekit.h>
#include <stdio.h>
#include <stdlib.h>

static void check(anekit_status status) {
    if (status == ANEKIT_OK) return;
    fprintf(stderr, "%s\n", anekit_last_error());
    // With this status the results are there all the same.
    if (status != ANEKIT_INACCURATE) exit(1);
}

// Zeros and ones in turn, with 1 for each flexible extent. The library converts floats to the model's own type.
static anekit_tensor made_up(anekit_tensor input) {
    size_t count = 1;
    for (int axis = 0; axis < input.rank; axis++) {
        if (input.shape[axis] < 0) input.shape[axis] = 1;
        count *= (size_t)input.shape[axis];
    }
    float *numbers = malloc(count * sizeof(float));
    for (size_t i = 0; i < count; i++) numbers[i] = (float)((i + 1) % 2);
    input.dtype = ANEKIT_FLOAT32;
    input.data = numbers;
    input.size = count * sizeof(float);
    return input;
}

int main(int argc, char **argv) {
    if (argc < 2) {
        fprintf(stderr, "usage: run MODEL [DEVICE]\n");
        return 2;
    }
    anekit_options *options;
    anekit_model *model;
    check(anekit_options_new(&options));
    if (argc > 2) check(anekit_options_set(options, "device", argv[2]));
    check(anekit_load(ANEKIT_GRAPH, argv[1], options, &model));
    anekit_options_free(options);

    const anekit_tensor *declared;
    size_t count;
    check(anekit_inputs(model, &declared, &count));
    anekit_tensor *inputs = calloc(count, sizeof(anekit_tensor));
    for (size_t i = 0; i < count; i++) inputs[i] = made_up(declared[i]);

    // An output without a name is the first. One without room learns how much it needs, at the cost of a run.
    anekit_tensor output = {.dtype = ANEKIT_FLOAT32};
    anekit_status status = anekit_run(model, inputs, count, &output, 1);
    if (status == ANEKIT_ERROR_CAPACITY) {
        output.data = malloc(output.size);
        output.capacity = output.size;
        status = anekit_run(model, inputs, count, &output, 1);
    }
    check(status);
    for (size_t i = 0; i < output.size / sizeof(float); i++) printf("%.7g\n", ((float *)output.data)[i]);

    const char *device;
    double fraction;
    check(anekit_device(model, &device));
    check(anekit_engine_mac_fraction(model, &fraction));
    fprintf(stderr, "on %s, with %.0f%% on the engine\n", device, 100 * fraction);

    for (size_t i = 0; i < count; i++) free(inputs[i].data);
    free(inputs);
    free(output.data);
    anekit_free(model);
    return 0;
}
