// What the parts of the stand-in share. It is plain Objective-C for GCC, with no ARC and no blocks.

#import <Foundation/Foundation.h>
#include <stdbool.h>
#include <stdint.h>

// audit.m

// Whether STANDIN_FAULT asks for this fault.
BOOL fault(const char *name);
// Records a misuse, which makes the process fail when it exits.
void complain(NSString *format, ...);
// Unless the condition holds, complains and raises an exception.
void require(BOOL condition, NSString *format, ...);
void require_pool(void);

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
void end_engine_access(IOSurfaceRef surface);

// The simulator, from src/lib.rs. Ports are numbered by symbol index.

typedef struct Program Program;
typedef enum { Inputs, Outputs } Side;
typedef struct {
    const char *name, *type;
    size_t extents[5], strides[4], bytes;
} Port;
enum { MessageSize = 1024 };

Program *standin_compile(const char *chip, size_t row_alignment, const void *text, size_t text_length,
                         const void *weights, size_t weights_length, char *message);
void standin_free(Program *program);
size_t standin_port_count(const Program *program, Side side);
Port standin_port(const Program *program, Side side, size_t symbol);
bool standin_evaluate(const Program *program, void *const *inputs, void *const *outputs, char *message);

// device.m

const char *chip(void);
NSError *make_error(NSString *domain, NSInteger code, NSString *description, NSError *underlying);
// Fills the slot with an error of the engine's domain and returns NO.
BOOL engine_error(NSError **slot, NSInteger code, NSString *description);

// attributes.m

NSDictionary *model_attributes(const Program *program);

// descriptor.m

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
}
- (BOOL)runProgram:(const Program *)program error:(NSError **)error;
@end
