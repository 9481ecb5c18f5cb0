// A program's text and weights, and the identifier made from them.

#import "standin.h"

// FNV-1a, padded to the length of the SHA-256 that Apple uses.
NSString *digest(NSData *data) {
    const uint8_t *bytes = [data bytes];
    unsigned long long hash = 0xcbf29ce484222325;
    for (size_t i = 0, length = [data length]; i < length; i++) hash = (hash ^ bytes[i]) * 0x100000001b3;
    return [NSString stringWithFormat:@"%064llX", hash];
}

static NSData *weight_file(NSDictionary *files) {
    require([files isKindOfClass:[NSDictionary class]], @"the weights must be a dictionary");
    if ([files count] == 0) return nil;
    NSDictionary *file = [files objectForKey:@"@model_path/weights/weight.bin"];
    require([files count] == 1 && [file isKindOfClass:[NSDictionary class]],
            @"the only weight file must be @model_path/weights/weight.bin");
    id offset = [file objectForKey:@"offset"], data = [file objectForKey:@"data"];
    require([file count] == 2 && [offset isKindOfClass:[NSNumber class]] && [offset intValue] == 0 &&
                [data isKindOfClass:[NSData class]],
            @"a weight file must have exactly an offset of 0 and its data");
    require([data length] > 64, @"a weight file must hold a blob");
    return data;
}

static const void *held_weights;

// For tests that load one program at a time: where the weights lie that a descriptor holds, or NULL.
const void *standin_held_weights(void) { return __atomic_load_n(&held_weights, __ATOMIC_SEQ_CST); }

@implementation _ANEInMemoryModelDescriptor
+ (id)modelWithMILText:(NSData *)milText weights:(NSDictionary *)files optionsPlist:(NSData *)options {
    require([milText isKindOfClass:[NSData class]], @"the MIL text must be NSData");
    require(!options, @"the options plist must be nil");
    NSData *data = weight_file(files);
    _ANEInMemoryModelDescriptor *descriptor = [[self new] autorelease];
    descriptor->text = [milText copy];
    descriptor->weights = [data retain];
    __atomic_store_n(&held_weights, [data bytes], __ATOMIC_SEQ_CST);
    descriptor->identifier =
        [[NSString alloc] initWithFormat:@"%@_%@_%@", digest(milText), digest(data), digest(nil)];
    return descriptor;
}

- (void)dealloc {
    __atomic_store_n(&held_weights, NULL, __ATOMIC_SEQ_CST);
    [text release];
    [weights release];
    [identifier release];
    [super dealloc];
}
@end
