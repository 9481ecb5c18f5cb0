// All four tasks from C++, with handles that free themselves and errors as exceptions.
//
//     c++ -std=c++17 tasks.cpp $(pkg-config --cflags --libs anekit) -o tasks
//     ./tasks embed auto sentence-transformers/all-MiniLM-L6-v2 "The cat sleeps."

#include <anekit.h>

#include <initializer_list>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

using Options = std::unique_ptr<anekit_options, decltype(&anekit_options_free)>;
using Model = std::unique_ptr<anekit_model, decltype(&anekit_free)>;

static void check(anekit_status status) {
    if (status != ANEKIT_OK) throw std::runtime_error(anekit_last_error());
}

static Options options_of(std::initializer_list<std::pair<const char *, const char *>> values) {
    anekit_options *made;
    check(anekit_options_new(&made));
    Options options(made, anekit_options_free);
    for (auto [name, value] : values) check(anekit_options_set(options.get(), name, value));
    return options;
}

static Model load(anekit_kind kind, const char *device, const char *source) {
    anekit_model *model;
    check(anekit_load(kind, source, options_of({{"device", device}}).get(), &model));
    return {model, anekit_free};
}

static void print(const std::vector<float> &numbers) {
    for (float number : numbers) std::cout << number << '\n';
}

// For a graph that takes one row of floats, and gives at most 1,000.
static void run(const Model &model, std::vector<float> row) {
    anekit_tensor input{};
    input.dtype = ANEKIT_FLOAT32;
    input.rank = 2;
    input.shape[0] = 1;
    input.shape[1] = static_cast<int64_t>(row.size());
    input.data = row.data();
    input.size = row.size() * sizeof(float);

    std::vector<float> scores(1000);
    anekit_tensor output{};
    output.dtype = ANEKIT_FLOAT32;
    output.data = scores.data();
    output.capacity = scores.size() * sizeof(float);

    check(anekit_run(model.get(), &input, 1, &output, 1));
    scores.resize(output.size / sizeof(float));
    print(scores);
}

// Continues a text as it is, without a chat template.
static void generate(const Model &model, const char *text) {
    anekit_message prompt{nullptr, text};
    auto on_text = [](const char *piece, size_t size, void *) noexcept {
        std::cout.write(piece, static_cast<std::streamsize>(size)).flush();
        return 0;
    };
    Options sampling = options_of({{"temperature", "0"}, {"max_tokens", "32"}});
    check(anekit_generate(model.get(), &prompt, 1, sampling.get(), on_text, nullptr, nullptr));
    std::cout << '\n';
}

static void embed(const Model &model, const std::vector<const char *> &texts) {
    size_t dimensions;
    check(anekit_dimensions(model.get(), &dimensions));
    std::vector<float> vectors(texts.size() * dimensions);
    check(anekit_embed(model.get(), texts.data(), texts.size(), nullptr, vectors.data(), vectors.size()));
    print(vectors);
}

static void transcribe(const Model &model, const char *file) {
    auto on_segment = [](const anekit_segment *segment, void *) noexcept {
        std::cout << segment->text << std::endl;
        return 0;
    };
    check(anekit_transcribe_file(model.get(), file, nullptr, on_segment, nullptr));
}

int main(int argc, char **argv) try {
    const char *usage = "usage: tasks run|generate|embed|transcribe DEVICE MODEL NUMBERS...|TEXT|TEXTS...|FILE";
    if (argc < 5) throw std::runtime_error(usage);
    const std::string task = argv[1];
    const char *device = argv[2];
    const char *source = argv[3];
    const std::vector<const char *> rest(argv + 4, argv + argc);
    if (task == "run") {
        std::vector<float> row;
        for (const char *number : rest) row.push_back(std::stof(number));
        run(load(ANEKIT_GRAPH, device, source), row);
    } else if (task == "generate") {
        generate(load(ANEKIT_LANGUAGE_MODEL, device, source), rest[0]);
    } else if (task == "embed") {
        embed(load(ANEKIT_EMBEDDER, device, source), rest);
    } else if (task == "transcribe") {
        transcribe(load(ANEKIT_TRANSCRIBER, device, source), rest[0]);
    } else {
        throw std::runtime_error(usage);
    }
    return 0;
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
