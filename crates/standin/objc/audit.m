// Injected faults, complaints about misuse, and the count of what is still alive at exit.

#import "standin.h"
#include <unistd.h>

static const char *const FAULTS[] = {
    // On opening.
    "no-engine", "intel", "rosetta", "old-macos", "missing-selector", "changed-type", "missing-class",
    "no-runtime", "no-energy", "no-ioreport", "bare-interface",
    // On compiling and loading.
    "reject-compile", "stale-cache", "no-resources", "no-memory", "unloadable", "compiler-crash", "code-10",
    "code-22", "overlapping-rows", "killed",
    // On evaluating.
    "evaluate-fails", "silent-failure", "exception", "lost-handler", "noisy", "wrong-result", "swapped-ports",
    "skewed-rows", "glitch",
    // Calls that do not return.
    "hung-compile", "hung-load", "hung-evaluate", "hung-unload",
    // The other answers to the doctor's questions.
    "scale-after-sum", "read-outputs", "weights-per-function", "no-wiring", "slow-sharing", "slow-locks",
};
static const char *const COUNTED[CounterCount] = {"objects", "surfaces", "loaded programs"};
enum { FailedAudit = 70 };

static long counts[CounterCount];
static bool has_complained;

BOOL fault(const char *name) {
    const char *wanted = getenv("STANDIN_FAULT");
    return wanted && strcmp(wanted, name) == 0;
}

long setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

BOOL strikes(const char *name) {
    static long occasions;
    if (!fault(name)) return NO;
    long occasion = __atomic_fetch_add(&occasions, 1, __ATOMIC_SEQ_CST) - setting("STANDIN_SPARE", 0);
    return occasion >= 0 && occasion < setting("STANDIN_TIMES", LONG_MAX);
}

void dawdle_if(const char *name) {
    if (fault(name)) usleep(100000);
}

static long hung_calls;
static bool is_released;

void hang_if(const char *name) {
    if (!strikes(name)) return;
    __atomic_add_fetch(&hung_calls, 1, __ATOMIC_SEQ_CST);
    while (!__atomic_load_n(&is_released, __ATOMIC_SEQ_CST)) usleep(1000);
    __atomic_sub_fetch(&hung_calls, 1, __ATOMIC_SEQ_CST);
}

// For tests: lets the calls that hang go on.
void standin_release(void) { __atomic_store_n(&is_released, true, __ATOMIC_SEQ_CST); }

// STANDIN_LOG lets the script see the complaints of a process whose output a test has captured.
static void record(const char *message) {
    __atomic_store_n(&has_complained, true, __ATOMIC_SEQ_CST);
    fprintf(stderr, "stand-in: %s\n", message);
    const char *path = getenv("STANDIN_LOG");
    FILE *log = path ? fopen(path, "a") : NULL;
    if (log) {
        fprintf(log, "%s\n", message);
        fclose(log);
    }
}

static void record_formatted(NSString *format, va_list arguments) {
    NSAutoreleasePool *pool = [NSAutoreleasePool new];
    record([[[[NSString alloc] initWithFormat:format arguments:arguments] autorelease] UTF8String]);
    [pool release];
}

void complain(NSString *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    record_formatted(format, arguments);
    va_end(arguments);
}

void require(BOOL condition, NSString *format, ...) {
    if (condition) return;
    va_list arguments;
    va_start(arguments, format);
    record_formatted(format, arguments);
    va_end(arguments);
    [NSException raise:NSInvalidArgumentException format:@"the stand-in was misused"];
}

void require_pool(void) {
    if (![NSAutoreleasePool currentPool]) record("a call was made without pool");
}

void require_call(unsigned int qos, NSDictionary *options, NSError **error) {
    require_pool();
    require(qos == 21, @"the QoS must be 21, not %u", qos);
    require(error && !*error, @"the error slot must be given, and hold nil");
    require([options isKindOfClass:[NSDictionary class]], @"the options must be a dictionary, never nil");
}

// Foundation only logs to report misuse, such as an autorelease without a pool or a message to a zombie.
static void record_foundation_log(NSString *message) { complain(@"%@", message); }

void count(Counter counter, long change) { __atomic_add_fetch(&counts[counter], change, __ATOMIC_SEQ_CST); }

// For tests that look before the process exits.
long standin_live(Counter counter) { return __atomic_load_n(&counts[counter], __ATOMIC_SEQ_CST); }

@implementation StandinObject
+ (id)allocWithZone:(NSZone *)zone {
    require_pool();
    count(LiveObjects, 1);
    return [super allocWithZone:zone];
}

- (void)dealloc {
    require_pool();
    count(LiveObjects, -1);
    [super dealloc];
}
@end

__attribute__((constructor)) static void start_audit(void) {
    _NSLog_printf_handler = record_foundation_log;
    bool known = !getenv("STANDIN_FAULT");
    for (size_t i = 0; i < sizeof FAULTS / sizeof *FAULTS; i++) known |= fault(FAULTS[i]);
    if (!known) record("STANDIN_FAULT names no known fault");
}

__attribute__((destructor)) static void finish_audit(void) {
    await_handlers();
    // What a lost request or a call that hangs holds must never be freed.
    bool may_leak = fault("lost-handler") || hung_calls > 0;
    for (Counter counter = 0; counter < CounterCount && !may_leak; counter++) {
        char message[64];
        snprintf(message, sizeof message, "leaked %s: %ld", COUNTED[counter], standin_live(counter));
        if (standin_live(counter) != 0) record(message);
    }
    if (has_complained) _exit(FailedAudit);
}
