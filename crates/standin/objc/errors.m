// The runtime's errors, in the dialect of macOS 27 or in that of earlier versions.

#import "standin.h"

NSError *make_error(NSString *domain, NSInteger code, NSString *description, NSError *underlying) {
    NSMutableDictionary *details = [NSMutableDictionary dictionary];
    [details setObject:description forKey:NSLocalizedDescriptionKey];
    if (underlying) [details setObject:underlying forKey:NSUnderlyingErrorKey];
    return [NSError errorWithDomain:domain code:code userInfo:details];
}

BOOL engine_error(NSError **slot, NSInteger code, NSString *description) {
    *slot = make_error(@"com.apple.appleneuralengine", code, description, nil);
    return NO;
}

BOOL compiler_error(NSError **slot, NSString *reason) {
    NSString *domain = @"com.apple.appleneuralengine.compiler";
    *slot = make_error(domain, 1, @"ANECCompile() FAILED", make_error(domain, 1, reason, nil));
    return NO;
}

// The description does not say who crashed.
BOOL crash_error(NSError **slot) {
    NSDictionary *details = [NSDictionary
        dictionaryWithObjectsAndKeys:@"Couldn't communicate with a helper application.", NSLocalizedDescriptionKey,
                                     @"connection to service named com.apple.ANECompilerService",
                                     @"NSDebugDescription", nil];
    *slot = [NSError errorWithDomain:@"NSCocoaErrorDomain" code:macos() < 27 ? 4097 : 4099 userInfo:details];
    return NO;
}

BOOL load_error(NSError **slot, int status) {
    return engine_error(slot, 6, [NSString stringWithFormat:@"Program load failure (0x%X0004)", status]);
}

BOOL full_error(NSError **slot) {
    return macos() < 27 ? load_error(slot, 5) : engine_error(slot, 54, @"no ANE resources (transient; retry)");
}

BOOL memory_error(NSError **slot) {
    return macos() < 27 ? load_error(slot, 2) : engine_error(slot, 53, @"no memory (status 1, stage 4)");
}
