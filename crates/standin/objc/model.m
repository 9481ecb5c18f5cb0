// `_ANEInMemoryModel`: the order of calls, the staging folder and the cache of compiled programs.

#import "standin.h"
#include <objc/runtime.h>
#include <sys/stat.h>

enum { DefaultQoS = 21 };
typedef enum { Created, Compiled, Loaded, Unloaded, FailedToLoad } State;

// The identifiers that this process has compiled.
static NSMutableSet *cache;

@interface _ANEInMemoryModel : StandinObject {
    _ANEInMemoryModelDescriptor *descriptor;
    State state;
    Program *program;
    long evaluations;
}
@end

static void require_call(unsigned int qos, NSError **error) {
    require_pool();
    require(qos == DefaultQoS, @"the QoS must be %d, not %u", DefaultQoS, qos);
    require(error && !*error, @"the error slot must be given, and hold nil");
}

static void require_options(NSDictionary *options) {
    require([options isKindOfClass:[NSDictionary class]], @"the options must be a dictionary, never nil");
}

static BOOL is_cached(NSString *identifier) {
    @synchronized(cache) {
        return [cache containsObject:identifier];
    }
}

static BOOL compiled_model_exists(id model, SEL selector);

@implementation _ANEInMemoryModel
// A method cannot be taken away again, so the one that the faults alter is added at run time.
+ (void)load {
    if (fault("missing-selector")) return;
    const char *types = fault("changed-type") ? "q16@0:8" : "C16@0:8";
    class_addMethod(self, sel_registerName("compiledModelExists"), (IMP)(void *)compiled_model_exists, types);
}

+ (void)initialize {
    cache = [NSMutableSet new];
}

+ (id)inMemoryModelWithDescriptor:(_ANEInMemoryModelDescriptor *)given {
    require([given isKindOfClass:[_ANEInMemoryModelDescriptor class]], @"a model needs a descriptor");
    _ANEInMemoryModel *model = [[self new] autorelease];
    model->descriptor = [given retain];
    return model;
}

- (void)dealloc {
    if (state == Loaded) complain(@"a model was freed without being unloaded");
    if (program) standin_free(program);
    [descriptor release];
    [super dealloc];
}

- (NSString *)hexStringIdentifier {
    require_pool();
    return descriptor->identifier;
}

// Not directly in TMPDIR, so that guessing the path goes wrong.
- (NSString *)localModelPath {
    require_pool();
    NSString *root = [NSString stringWithFormat:@"%s/standin", getenv("TMPDIR") ?: "/tmp"];
    mkdir([root fileSystemRepresentation], 0700);
    return [root stringByAppendingPathComponent:descriptor->identifier];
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

- (BOOL)makeProgram:(NSError **)error {
    char message[MessageSize] = "the fault reject-compile is set";
    NSData *text = descriptor->text, *weights = descriptor->weights;
    size_t row_alignment = atol(getenv("STANDIN_ROW_ALIGNMENT") ?: "64");
    if (!fault("reject-compile"))
        program = standin_compile(chip(), row_alignment, [text bytes], [text length], [weights bytes],
                                  [weights length], message);
    if (program) return YES;
    NSString *domain = @"com.apple.appleneuralengine.compiler";
    NSString *reason = [NSString stringWithFormat:@"InvalidMILProgram: %s", message];
    *error = make_error(domain, 1, @"ANECCompile() FAILED", make_error(domain, 1, reason, nil));
    return NO;
}

- (BOOL)compileWithQoS:(unsigned int)qos options:(NSDictionary *)options error:(NSError **)error {
    require_call(qos, error);
    require_options(options);
    require(state == Created, @"only a fresh model may be compiled");
    require(!is_cached(descriptor->identifier) || fault("stale-cache"),
            @"a cached program was compiled again");
    [self requireStagedFiles];
    // Apple's runtime leaves files of its own in the folder.
    [descriptor->text writeToFile:[self staged:@"net.plist"] atomically:NO];
    if (![self makeProgram:error]) return NO;
    @synchronized(cache) {
        [cache addObject:descriptor->identifier];
    }
    state = Compiled;
    return YES;
}

- (BOOL)loadWithQoS:(unsigned int)qos options:(NSDictionary *)options error:(NSError **)error {
    require_call(qos, error);
    require_options(options);
    require(state == Created || state == Compiled, @"a model may be loaded only once");
    BOOL from_cache = state == Created;
    if (from_cache)
        require(compiled_model_exists(self, NULL), @"a model was loaded before it was compiled");
    else
        [self requireStagedFiles];
    state = FailedToLoad;
    if (fault("no-resources")) return engine_error(error, 54, @"no ANE resources (transient; retry)");
    if (from_cache && fault("stale-cache"))
        return engine_error(error, 10, @"verifyBundleAtPath: invalid model");
    if (from_cache && ![self makeProgram:error]) return NO;
    state = Loaded;
    count(LoadedPrograms, 1);
    return YES;
}

- (NSDictionary *)modelAttributes {
    require_pool();
    return state == Loaded ? model_attributes(program) : [NSDictionary dictionary];
}

- (BOOL)evaluateWithQoS:(unsigned int)qos
                options:(NSDictionary *)options
                request:(_ANERequest *)request
                  error:(NSError **)error {
    require_call(qos, error);
    require_options(options);
    require(state == Loaded, @"only a loaded model may be evaluated");
    require([request isKindOfClass:[_ANERequest class]], @"the request must be an _ANERequest");
    if (fault("exception"))
        [NSException raise:NSInvalidArgumentException format:@"the fault exception is set"];
    __atomic_add_fetch(&evaluations, 1, __ATOMIC_SEQ_CST);
    @try {
        return [request runProgram:program error:error];
    } @finally {
        __atomic_sub_fetch(&evaluations, 1, __ATOMIC_SEQ_CST);
    }
}

- (BOOL)unloadWithQoS:(unsigned int)qos error:(NSError **)error {
    require_call(qos, error);
    require(state == Loaded, @"only a loaded model may be unloaded");
    require(!__atomic_load_n(&evaluations, __ATOMIC_SEQ_CST), @"a model was unloaded during an evaluation");
    state = Unloaded;
    count(LoadedPrograms, -1);
    // Apple's runtime deletes the folder, whoever else is using it. This much spoils it just as well.
    remove([[self staged:@"model.mil"] fileSystemRepresentation]);
    return YES;
}
@end

static BOOL compiled_model_exists(id model, SEL selector) {
    return is_cached([model hexStringIdentifier]) || fault("stale-cache");
}
