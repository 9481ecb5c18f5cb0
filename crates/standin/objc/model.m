// `_ANEInMemoryModel`: the order of calls and the staging folder.

#import "standin.h"
#include <objc/runtime.h>
#include <sys/stat.h>

typedef enum { Created, Compiled, Loaded, Unloaded, FailedToLoad } State;

@interface _ANEInMemoryModel : StandinObject {
    _ANEInMemoryModelDescriptor *descriptor;
    NSString *identifier;
    State state;
    LoadedProgram *loaded;
}
- (void)dropDescriptor;
@end

static BOOL compiled_model_exists(id model, SEL selector);

static void set_descriptor(id model, SEL selector, id descriptor) {
    require(!descriptor, @"a model's descriptor may only be taken away");
    [model dropDescriptor];
}

@implementation _ANEInMemoryModel
// A method cannot be taken away again, so those that the faults alter are added at run time.
+ (void)load {
    if (!fault("bare-interface"))
        class_addMethod(self, sel_registerName("setDescriptor:"), (IMP)(void *)set_descriptor, "v24@0:8@16");
    if (fault("missing-selector")) return;
    const char *types = fault("changed-type") ? "q16@0:8" : "C16@0:8";
    class_addMethod(self, sel_registerName("compiledModelExists"), (IMP)(void *)compiled_model_exists, types);
}

+ (id)inMemoryModelWithDescriptor:(_ANEInMemoryModelDescriptor *)given {
    require([given isKindOfClass:[_ANEInMemoryModelDescriptor class]], @"a model needs a descriptor");
    _ANEInMemoryModel *model = [[self new] autorelease];
    model->descriptor = [given retain];
    model->identifier = [given->identifier retain];
    return model;
}

- (void)dropDescriptor {
    require(state == Loaded, @"a model needs its descriptor until it is loaded");
    [descriptor release];
    descriptor = nil;
}

- (void)dealloc {
    [loaded release];
    [descriptor release];
    [identifier release];
    [super dealloc];
}

- (NSString *)hexStringIdentifier {
    require_pool();
    return identifier;
}

// Not directly in TMPDIR, so that guessing the path goes wrong.
- (NSString *)localModelPath {
    require_pool();
    NSString *root = [NSString stringWithFormat:@"%s/standin", getenv("TMPDIR") ?: "/tmp"];
    mkdir([root fileSystemRepresentation], 0700);
    return [root stringByAppendingPathComponent:identifier];
}

- (NSString *)staged:(NSString *)name {
    return [[self localModelPath] stringByAppendingPathComponent:name];
}

- (void)requireStaged:(NSString *)name content:(NSData *)expected {
    struct stat status;
    BOOL exists = lstat([[self staged:name] fileSystemRepresentation], &status) == 0;
    require(exists || !expected, @"%@ is not staged", name);
    if (!exists) return;
    require(S_ISREG(status.st_mode) && [expected isEqual:[NSData dataWithContentsOfFile:[self staged:name]]],
            @"the staged %@ differs from the descriptor's", name);
}

- (void)requireStagedFiles {
    [self requireStaged:@"model.mil" content:descriptor->text];
    [self requireStaged:@"weights/weight.bin" content:descriptor->weights];
}

- (BOOL)compileWithQoS:(unsigned int)qos options:(NSDictionary *)options error:(NSError **)error {
    require_call(qos, options, error);
    require(state == Created, @"only a fresh model may be compiled");
    [self requireStagedFiles];
    // Apple's runtime leaves files of its own in the folder.
    [descriptor->text writeToFile:[self staged:@"net.plist"] atomically:NO];
    if (!compile_program(identifier, descriptor->text, descriptor->weights, error)) return NO;
    state = Compiled;
    return YES;
}

- (BOOL)loadWithQoS:(unsigned int)qos options:(NSDictionary *)options error:(NSError **)error {
    require_call(qos, options, error);
    require(state == Created || state == Compiled, @"a model may be loaded only once");
    BOOL from_cache = state == Created;
    if (from_cache)
        require(compiled_model_exists(self, NULL), @"a model was loaded before it was compiled");
    else
        [self requireStagedFiles];
    state = FailedToLoad;
    if (fault("code-10") || (from_cache && fault("stale-cache")))
        return engine_error(error, 10, @"verifyBundleAtPath: invalid model");
    loaded = [[LoadedProgram withText:descriptor->text weights:descriptor->weights error:error] retain];
    if (!loaded) return NO;
    state = Loaded;
    // As in Apple's runtime, only a model that has saved its files lets go of its descriptor.
    if (!from_cache) [self dropDescriptor];
    return YES;
}

- (NSDictionary *)modelAttributes {
    require_pool();
    return state == Loaded ? model_attributes(loaded->program) : [NSDictionary dictionary];
}

- (signed char)queueDepth {
    return state == Loaded ? QueueDepth : 0;
}

- (void)purgeCompiledModel {
    purge(identifier);
}

- (BOOL)evaluateWithQoS:(unsigned int)qos
                options:(NSDictionary *)options
                request:(_ANERequest *)request
                  error:(NSError **)error {
    require_call(qos, options, error);
    require(state == Loaded, @"only a loaded model may be evaluated");
    return [loaded evaluate:request error:error];
}

- (BOOL)unloadWithQoS:(unsigned int)qos error:(NSError **)error {
    require_call(qos, [NSDictionary dictionary], error);
    require(state == Loaded, @"only a loaded model may be unloaded");
    [loaded unload];
    state = Unloaded;
    // Apple's runtime deletes the folder, whoever else is using it. This much spoils it just as well.
    remove([[self staged:@"model.mil"] fileSystemRepresentation]);
    return YES;
}
@end

static BOOL compiled_model_exists(id model, SEL selector) {
    return is_cached([model hexStringIdentifier]) || fault("stale-cache");
}
