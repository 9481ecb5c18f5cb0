// What the parts of the stand-in share. It is plain Objective-C for GCC, with no ARC and no blocks.

#import <Foundation/Foundation.h>
#include <stdbool.h>
#include <stdint.h>

// audit.m

// Whether STANDIN_FAULT asks for this fault.
BOOL fault(const char *name);
// As `fault`, but it spares the first STANDIN_SPARE occasions, and then strikes STANDIN_TIMES times at most.
BOOL strikes(const char *name);
// Does not return while this fault strikes.
void hang_if(const char *name);
// The number in an environment variable.
long setting(const char *name, long otherwise);
// Takes far longer than any call does, if this is the fault.
void dawdle_if(const char *name);
// Records a misuse, which makes the process fail when it exits.
void complain(NSString *format, ...);
// Unless the condition holds, complains and raises an exception.
void require(BOOL condition, NSString *format, ...);
void require_pool(void);
// Checks what every call into the runtime has.
void require_call(unsigned int qos, NSDictionary *options, NSError **error);

typedef enum { LiveObjects, LiveSurfaces, LoadedPrograms, CounterCount } Counter;
void count(Counter counter, long change);

// Counts its live instances.
@interface StandinObject : NSObject
@end

// surface.m

// The struct stays opaque outside surface.m, or GCC would write its fields into type encodings.
typedef struct __IOSurface *IOSurfaceRef;
size_t IOSurfaceGetAllocSize(IOSurfaceRef surface);
void retain_surface(IOSurfaceRef surface);
void CFRelease(IOSurfaceRef surface);
// The engine's access to a surface. It is NULL, and needs no end, if the host has the surface locked.
void *begin_engine_access(IOSurfaceRef surface);
void end_engine_access(IOSurfaceRef surface, BOOL has_written);
// Whether the engine has ever written to it.
BOOL holds_output(IOSurfaceRef surface);

// The simulator, from src/lib.rs. A function's ports are in the order of their symbols.

typedef struct Program Program;
typedef struct Function Function;
typedef enum { Inputs, Outputs } Side;
typedef struct {
    const char *name, *type;
    size_t extents[5], strides[4], bytes;
} Port;
enum { MessageSize = 1024 };

Program *standin_compile(const char *chip, size_t row_alignment, const char *fault, const void *text,
                         size_t text_length, const void *weights, size_t weights_length, char *message);
void standin_free(Program *program);
size_t standin_function_count(const Program *program);
const Function *standin_function(const Program *program, size_t index);
const char *standin_function_name(const Function *function);
// Symbols are counted over all functions.
size_t standin_first_symbol(const Function *function, Side side);
size_t standin_port_count(const Function *function, Side side);
Port standin_port(const Function *function, Side side, size_t port);
bool standin_evaluate(const Function *function, void *const *inputs, void *const *outputs, char *message);

// device.m

const char *chip(void);
// Changes the Mac's count of wired memory.
void wire(long bytes);
// The major version of macOS, which decides the dialect of errors.
long macos(void);

// errors.m

NSError *make_error(NSString *domain, NSInteger code, NSString *description, NSError *underlying);
// Each of these fills the slot and returns NO.
BOOL engine_error(NSError **slot, NSInteger code, NSString *description);
BOOL compiler_error(NSError **slot, NSString *reason);
BOOL crash_error(NSError **slot);
// A failed load as every version of macOS words it, with the driver's status.
BOOL load_error(NSError **slot, int status);
BOOL full_error(NSError **slot);
BOOL memory_error(NSError **slot);

// attributes.m

NSDictionary *model_attributes(const Program *program);

// descriptor.m
NSString *digest(NSData *data);

@interface _ANEInMemoryModelDescriptor : StandinObject {
@public
    NSData *text, *weights;
    NSString *identifier;
}
@end

// request.m
@interface _ANERequest : StandinObject {
    NSArray *objects[2], *symbols[2];
    NSNumber *procedure;
  @public
    id events, statistics;
    void *handler;
}
- (BOOL)validate;
- (BOOL)runProgram:(const Program *)program isFaulty:(BOOL)isFaulty error:(NSError **)error;
@end

// daemon.m
enum { QueueDepth = 127 };
BOOL is_cached(NSString *key);
void purge(NSString *key);
BOOL compile_program(NSString *key, NSData *text, NSData *weights, NSError **error);

@interface LoadedProgram : StandinObject {
    BOOL is_unloaded, is_faulty, has_run;
  @public
    Program *program;
    long evaluations, slots, wired_bytes;
}
+ (LoadedProgram *)withText:(NSData *)text weights:(NSData *)weights error:(NSError **)error;
- (BOOL)evaluate:(_ANERequest *)request error:(NSError **)error;
- (BOOL)run:(_ANERequest *)request error:(NSError **)error;
- (void)unload;
@end

// queue.m
// Runs the request on another thread, and then calls its handler.
BOOL enqueue(LoadedProgram *program, _ANERequest *request);
void await_handlers(void);

// events.m
void await_events(id events);
void signal_events(id events);

// power.m
void draw_power(void);
