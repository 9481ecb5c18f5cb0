// What both routes reach: the compiler, its cache, and the programs that are loaded.
#import "standin.h"
#include <signal.h>
#include <unistd.h>

enum { MostLoaded = 119 };

// With STANDIN_STATE, the cache is a folder that outlives the process, with a file of MIL text for each
// program. Compiles are logged in it.
static NSMutableSet *cache;
static long loads;

static NSString *state_file(NSString *name) {
    const char *folder = getenv("STANDIN_STATE");
    return folder ? [NSString stringWithFormat:@"%s/%@", folder, name] : nil;
}

static BOOL compiled_here(NSString *key) {
    [LoadedProgram class];
    @synchronized(cache) {
        return [cache containsObject:key];
    }
}

BOOL is_cached(NSString *key) {
    return compiled_here(key) || (state_file(key) && access([state_file(key) UTF8String], F_OK) == 0);
}

void purge(NSString *key) {
    if (state_file(key)) unlink([state_file(key) UTF8String]);
    @synchronized(cache) {
        [cache removeObject:key];
    }
}

static void log_compile(const char *outcome) {
    FILE *log = state_file(@"compiles") ? fopen([state_file(@"compiles") UTF8String], "a") : NULL;
    if (!log) return;
    fprintf(log, "%s %.3f\n", outcome, [NSDate timeIntervalSinceReferenceDate]);
    fclose(log);
}

static Program *make_program(NSData *text, NSData *weights, NSError **error) {
    char message[MessageSize] = "the fault reject-compile is set";
    size_t row_alignment = setting("STANDIN_ROW_ALIGNMENT", 64);
    Program *program = fault("reject-compile")
                           ? NULL
                           : standin_compile(chip(), row_alignment, getenv("STANDIN_FAULT") ?: "", [text bytes],
                                             [text length], [weights bytes], [weights length], message);
    if (!program) compiler_error(error, [NSString stringWithFormat:@"InvalidMILProgram: %s", message]);
    return program;
}

// STANDIN_REJECT is a piece of MIL text, of which a program may hold STANDIN_TOLERATE at most.
static BOOL is_too_hard(NSData *text) {
    if (!getenv("STANDIN_REJECT")) return NO;
    NSString *whole = [[[NSString alloc] initWithData:text encoding:NSUTF8StringEncoding] autorelease];
    NSArray *parts = [whole componentsSeparatedByString:[NSString stringWithUTF8String:getenv("STANDIN_REJECT")]];
    return [parts count] - 1 > (size_t)setting("STANDIN_TOLERATE", 0);
}

BOOL compile_program(NSString *key, NSData *text, NSData *weights, NSError **error) {
    require(!compiled_here(key) || fault("stale-cache") || fault("code-10"), @"a cached program was compiled again");
    if (fault("killed")) raise(SIGKILL);
    hang_if("hung-compile");
    if (fault("code-22")) return engine_error(error, 22, @"Host too old, ANE hardware not available");
    if (strikes("compiler-crash")) {
        log_compile("crashed");
        return crash_error(error);
    }
    Program *program = NULL;
    // With the fault unloadable, it is the driver that refuses such a program.
    if (is_too_hard(text) && !fault("unloadable"))
        compiler_error(error, @"CompilationFailure");
    else
        program = make_program(text, weights, error);
    log_compile(program ? "compiled" : "rejected");
    if (!program) return NO;
    standin_free(program);
    if (state_file(key)) [text writeToFile:state_file(key) atomically:NO];
    @synchronized(cache) {
        [cache addObject:key];
    }
    return YES;
}

long standin_live(Counter counter);

@implementation LoadedProgram

+ (void)initialize {
    cache = [NSMutableSet new];
}

static BOOL may_load(NSData *text, NSError **error) {
    if (strikes("no-resources") || standin_live(LoadedPrograms) >= setting("STANDIN_MOST_LOADED", MostLoaded))
        return full_error(error);
    if (strikes("no-memory")) return memory_error(error);
    if (fault("unloadable") && is_too_hard(text)) return load_error(error, 1);
    return YES;
}

+ (LoadedProgram *)withText:(NSData *)text weights:(NSData *)weights error:(NSError **)error {
    hang_if("hung-load");
    if (!may_load(text, error)) return nil;
    Program *made = make_program(text, weights, error);
    if (!made) return nil;
    LoadedProgram *loaded = [[self new] autorelease];
    loaded->program = made;
    // The first STANDIN_SPARE programs give right results whatever the fault.
    loaded->is_faulty = __atomic_fetch_add(&loads, 1, __ATOMIC_SEQ_CST) >= setting("STANDIN_SPARE", 0);
    count(LoadedPrograms, 1);
    loaded->wired_bytes = [weights length] * (fault("weights-per-function") ? standin_function_count(made) : 1);
    wire(loaded->wired_bytes);
    return loaded;
}

- (void)dealloc {
    if (!is_unloaded) complain(@"a model was freed without being unloaded");
    standin_free(program);
    [super dealloc];
}

- (BOOL)evaluate:(_ANERequest *)request error:(NSError **)error {
    require([request isKindOfClass:[_ANERequest class]], @"the request must be an _ANERequest");
    require(request->handler || !request->events, @"a request with events needs a handler");
    if (fault("exception"))
        [NSException raise:NSInvalidArgumentException format:@"the fault exception is set"];
    if (![request validate] || fault("silent-failure")) return NO;
    __atomic_add_fetch(&evaluations, 1, __ATOMIC_SEQ_CST);
    return request->handler ? enqueue(self, request) : [self run:request error:error];
}

- (BOOL)run:(_ANERequest *)request error:(NSError **)error {
    static int is_instant = -1;
    if (is_instant < 0) is_instant = getenv("STANDIN_INSTANT") != NULL;
    @try {
        hang_if("hung-evaluate");
        draw_power();
        // The first run is the binding's own check, which must pass.
        if (is_instant && __atomic_exchange_n(&has_run, YES, __ATOMIC_SEQ_CST)) return YES;
        return [request runProgram:program isFaulty:is_faulty error:error];
    } @finally {
        __atomic_sub_fetch(&evaluations, 1, __ATOMIC_SEQ_CST);
    }
}

- (void)unload {
    require(!__atomic_load_n(&evaluations, __ATOMIC_SEQ_CST), @"a model was unloaded during an evaluation");
    hang_if("hung-unload");
    is_unloaded = YES;
    count(LoadedPrograms, -1);
    wire(-wired_bytes);
}

@end
