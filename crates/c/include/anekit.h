// anekit runs neural networks on the Apple Neural Engine, on a simulator of it, or on the CPU.
//
// Texts are UTF-8 and end in a NUL. A pointer may only be null where its function says so. The library keeps none of
// the caller's pointers after a call, but for the context of `anekit_options_on_event`.
//
// Any thread may use any handle, and calls on one model take turns. A callback runs on the thread of its call, and must
// return: it may not throw or jump out. What it is given lasts until then.
//
// This file is generated from the library's source.

#ifndef ANEKIT_H
#define ANEKIT_H

#include <stddef.h>
#include <stdint.h>

// The version of this header.
#define ANEKIT_VERSION "0.1.0"

// The most axes that a tensor has.
#define ANEKIT_MAX_RANK 16

// A model that is ready to run.
typedef struct anekit_model anekit_model;

// The options for loading a model, or for one kind of call. A function refuses any that it has no use for.
typedef struct anekit_options anekit_options;

// How a call ended. Unless it is `ANEKIT_OK`, `anekit_last_error` says more.
typedef int32_t anekit_status;

typedef int32_t anekit_event_kind;

// Something to show a user who waits. Later versions may add kinds.
typedef struct anekit_event {
  anekit_event_kind kind;
  const char *text;
  uint64_t done;
  uint64_t total;
} anekit_event;

typedef void (*anekit_event_callback)(const struct anekit_event *event, void *context);

// What a model is loaded for.
typedef int32_t anekit_kind;

// The type of a tensor's elements. The numbers are ONNX's.
typedef int32_t anekit_dtype;

// A row-major array in the caller's memory, as an input or an output of a graph.
typedef struct anekit_tensor {
  // The input's or the output's. Null stands for the one at the same index.
  const char *name;
  // It may differ from the model's, if the values fit. For an output, 0 asks for the model's.
  anekit_dtype dtype;
  // How many numbers of `shape` count.
  int32_t rank;
  int64_t shape[ANEKIT_MAX_RANK];
  // An input's is only read. It may be null if there is nothing to read or no room to write.
  void *data;
  // The bytes that the elements take.
  size_t size;
  // For an output, the bytes that `data` has room for.
  size_t capacity;
} anekit_tensor;

// One turn of a conversation.
typedef struct anekit_message {
  // "system", "user" or "assistant". Null in a lone message makes its content a text to continue as it is.
  const char *role;
  const char *content;
} anekit_message;

// Is given more of the text: `size` bytes of whole characters, and then a NUL. Any result but 0 cancels the call.
typedef int (*anekit_text_callback)(const char *text, size_t size, void *context);

// Why a generation ended.
typedef int32_t anekit_finish;

// About a sentence of a transcript.
typedef struct anekit_segment {
  // In seconds from the start of the sound.
  double start;
  double end;
  // Without spaces around it.
  const char *text;
  // The code of the spoken language, such as "en".
  const char *language;
} anekit_segment;

// Is given each segment in turn. Any result but 0 cancels the call.
typedef int (*anekit_segment_callback)(const struct anekit_segment *segment, void *context);

#define ANEKIT_OK 0

// An argument, a file or a model cannot be used.
#define ANEKIT_ERROR_INPUT 1

// The device, the network or the operating system failed.
#define ANEKIT_ERROR_SYSTEM 2

// A buffer for a result is too small. Nothing was written to it, and the call can be made again.
#define ANEKIT_ERROR_CAPACITY 3

// The library met a fault of its own. The model of that call can then only be freed.
#define ANEKIT_ERROR_INTERNAL 4

// `anekit_cancel` or a callback stopped the call.
#define ANEKIT_CANCELLED 5

// The call gave all its results, but the engine's are not the CPU's. The message names the layer and the way out.
#define ANEKIT_INACCURATE 6

// A choice that was made for the user, or something else worth knowing.
#define ANEKIT_EVENT_NOTE 1

// The engine's answer is not the CPU's.
#define ANEKIT_EVENT_WARNING 2

// Bytes of the file that `text` names have been fetched.
#define ANEKIT_EVENT_DOWNLOAD 3

// Steps have been done of the work that `text` names, such as "compiling".
#define ANEKIT_EVENT_PROGRESS 4

// For `anekit_run`: an ONNX, Core ML or MIL model.
#define ANEKIT_GRAPH 1

// For `anekit_generate`.
#define ANEKIT_LANGUAGE_MODEL 2

// For `anekit_embed`.
#define ANEKIT_EMBEDDER 3

// For `anekit_transcribe` and `anekit_transcribe_file`.
#define ANEKIT_TRANSCRIBER 4

#define ANEKIT_FLOAT32 1

#define ANEKIT_UINT8 2

#define ANEKIT_INT8 3

#define ANEKIT_UINT16 4

#define ANEKIT_INT16 5

#define ANEKIT_INT32 6

#define ANEKIT_INT64 7

// One byte, 0 or 1.
#define ANEKIT_BOOL 9

#define ANEKIT_FLOAT16 10

#define ANEKIT_FLOAT64 11

#define ANEKIT_UINT32 12

#define ANEKIT_UINT64 13

#define ANEKIT_BFLOAT16 16

// The model ended its text, or the text reached a "stop".
#define ANEKIT_FINISH_END 1

// It was cut at "max_tokens".
#define ANEKIT_FINISH_MAX_TOKENS 2

// It was cut because the context is full.
#define ANEKIT_FINISH_CONTEXT 3

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The version of the library that is loaded, such as "0.1.0". A program that was built for an earlier one works with it.
const char *anekit_version(void);

// The message of this thread's last call that did not give `ANEKIT_OK`, or "". It lasts until the next such call.
const char *anekit_last_error(void);

// Makes options that are all at their defaults.
anekit_status anekit_options_new(struct anekit_options **options);

// Sets an option, such as "device" to "sim". The manual lists them.
//
// A later value replaces an earlier one, but each "shape" and each "stop" is added to the others.
anekit_status anekit_options_set(struct anekit_options *options, const char *name, const char *value);

// Has a model that is loaded with these options report its events, until it is freed. The library itself prints nothing.
//
// A null callback takes the earlier one away. `context` is only passed on, and may be null.
anekit_status anekit_options_on_event(struct anekit_options *options,
                                      anekit_event_callback callback,
                                      void *context);

// Ends each call that has these options, now or later, with `ANEKIT_CANCELLED`. A load that has begun goes on.
//
// It returns at once, and may be called from another thread or a signal handler. Null is ignored.
void anekit_cancel(struct anekit_options *options);

// Models and calls that were given the options are not affected. Null is ignored.
void anekit_options_free(struct anekit_options *options);

// Loads a model from a file, a folder or a Hugging Face id, which is downloaded if need be. After an error, `*model` is null.
//
// `options` may be null.
anekit_status anekit_load(anekit_kind kind,
                          const char *source,
                          const struct anekit_options *options,
                          struct anekit_model **model);

// Calls that are under way still end as they would have, but no more may begin. Null is ignored.
void anekit_free(struct anekit_model *model);

// Gives where the model runs: "ane", "sim" or "cpu". The text lasts for ever.
anekit_status anekit_device(struct anekit_model *model, const char **device);

// Gives the share of the multiply-adds that the engine does, from 0 to 1.
//
// For a graph or an embedder it is that of the last call, and for another model the least of any of its passes.
anekit_status anekit_engine_mac_fraction(struct anekit_model *model,
                                         double *fraction);

// Gives a graph's inputs as it declares them, without data. They last as long as the model.
//
// A flexible extent is -1, and so is a rank that is not declared. `size` is then 0.
anekit_status anekit_inputs(struct anekit_model *model, const struct anekit_tensor **tensors, size_t *count);

// As `anekit_inputs`, for the outputs.
anekit_status anekit_outputs(struct anekit_model *model, const struct anekit_tensor **tensors, size_t *count);

// Runs a graph on a tensor for each input, and writes the outputs that are asked for. Its states carry over to the next run.
//
// The call sets each output's `dtype`, `rank`, `shape` and `size`. It does so with `ANEKIT_ERROR_CAPACITY` too, which
// leaves the states as they were. An output may overwrite an input.
anekit_status anekit_run(struct anekit_model *model,
                         const struct anekit_tensor *inputs,
                         size_t input_count,
                         struct anekit_tensor *outputs,
                         size_t output_count);

// Sets a graph's states to zeros, and its random ops to their seed.
anekit_status anekit_reset(struct anekit_model *model);

// Answers a conversation, and gives the text to `on_text` as it comes. What it shares with an earlier call is not read again.
//
// `options`, `context` and `finish` may be null.
anekit_status anekit_generate(struct anekit_model *model,
                              const struct anekit_message *messages,
                              size_t count,
                              const struct anekit_options *options,
                              anekit_text_callback on_text,
                              void *context,
                              anekit_finish *finish);

// Gives the length of an embedder's vectors.
anekit_status anekit_dimensions(struct anekit_model *model, size_t *dimensions);

// Writes the vectors of `count` texts one after another into `vectors`, which has room for `capacity` floats.
//
// A text that is too long for the model is cut, with a note. `options` is only for cancelling, and may be null.
anekit_status anekit_embed(struct anekit_model *model,
                           const char *const *texts,
                           size_t count,
                           const struct anekit_options *options,
                           float *vectors,
                           size_t capacity);

// Writes down one channel of `count` samples from -1 to 1, of which `rate` make a second.
//
// `options` and `context` may be null.
anekit_status anekit_transcribe(struct anekit_model *model,
                                const float *samples,
                                size_t count,
                                uint32_t rate,
                                const struct anekit_options *options,
                                anekit_segment_callback on_segment,
                                void *context);

// As `anekit_transcribe`, for a WAV, FLAC, MP3, M4A, Ogg Vorbis, AIFF or CAF file of any length.
anekit_status anekit_transcribe_file(struct anekit_model *model,
                                     const char *file,
                                     const struct anekit_options *options,
                                     anekit_segment_callback on_segment,
                                     void *context);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* ANEKIT_H */
