// The little of Core ML that `anekit bench` uses. Like the real one, it reaches the engine through `_ANEClient`.
// It takes models with one fp16 input and one fp16 output.

#import "standin.h"

enum { Float16 = 0x10010, CPUAndNeuralEngine = 3, RowElements = 48, Page = 16384, SmallestSurface = 49152, QoS = 21 };

bool standin_unpack(const char *package, const char *folder, char *message);
IOSurfaceRef IOSurfaceCreate(NSDictionary *properties);

@interface NSObject (Private)
+ (id)sharedConnection;
+ (id)modelAtURL:(NSURL *)url key:(NSString *)key;
+ (id)objectWithIOSurface:(IOSurfaceRef)surface;
+ (id)requestWithInputs:(NSArray *)inputs
           inputIndices:(NSArray *)inputIndices
                outputs:(NSArray *)outputs
          outputIndices:(NSArray *)outputIndices
          weightsBuffer:(id)weights
              perfStats:(NSArray *)statistics
         procedureIndex:(NSNumber *)procedure;
- (NSDictionary *)modelAttributes;
- (BOOL)compileModel:(id)model options:(NSDictionary *)options qos:(unsigned int)qos error:(NSError **)error;
- (BOOL)loadModel:(id)model options:(NSDictionary *)options qos:(unsigned int)qos error:(NSError **)error;
- (BOOL)unloadModel:(id)model options:(NSDictionary *)options qos:(unsigned int)qos error:(NSError **)error;
- (BOOL)evaluateWithModel:(id)model
                  options:(NSDictionary *)options
                  request:(id)request
                      qos:(unsigned int)qos
                    error:(NSError **)error;
@end

static NSNumber *number(long value) { return [NSNumber numberWithLong:value]; }
static NSArray *only(id element) { return [NSArray arrayWithObject:element]; }
static long field(NSDictionary *port, NSString *key) { return [[port objectForKey:key] longValue]; }
static id client(void) { return [NSClassFromString(@"_ANEClient") sharedConnection]; }

// Rows are padded, so that a caller who ignores the strides goes wrong.
@interface MLMultiArray : StandinObject {
  @public
    NSArray *extents;
    NSMutableArray *steps;
    NSMutableData *data;
    long rows, width, pitch;
}
@end

@implementation MLMultiArray
- (id)initWithShape:(NSArray *)shape dataType:(NSInteger)type error:(NSError **)error {
    require_pool();
    require(type == Float16 && [shape count], @"an array must hold fp16 and have a shape");
    self = [super init];
    extents = [shape copy];
    width = [[shape lastObject] longValue];
    pitch = (width / RowElements + 1) * RowElements;
    steps = [only(number(1)) mutableCopy];
    rows = 1;
    for (long axis = [shape count] - 2; axis >= 0; axis--) {
        [steps insertObject:number(rows * pitch) atIndex:0];
        rows *= [[shape objectAtIndex:axis] longValue];
    }
    data = [[NSMutableData alloc] initWithLength:2 * rows * pitch];
    return self;
}

- (void)dealloc {
    [extents release];
    [steps release];
    [data release];
    [super dealloc];
}

- (NSInteger)dataType { return Float16; }
- (NSArray *)shape { return extents; }
- (NSArray *)strides { return steps; }
- (void *)dataPointer { return [data mutableBytes]; }
// It is its own feature value.
- (id)multiArrayValue { return self; }
@end

@interface MLDictionaryFeatureProvider : StandinObject {
    NSDictionary *values;
}
@end

@implementation MLDictionaryFeatureProvider
- (id)initWithDictionary:(NSDictionary *)dictionary error:(NSError **)error {
    self = [super init];
    values = [dictionary copy];
    return self;
}

- (void)dealloc {
    [values release];
    [super dealloc];
}

- (id)featureValueForName:(NSString *)name { return [values objectForKey:name]; }
@end

@interface MLModelConfiguration : StandinObject {
  @public
    NSInteger units;
}
@end

@implementation MLModelConfiguration
- (void)setComputeUnits:(NSInteger)chosen { units = chosen; }
@end

static IOSurfaceRef make_surface(long bytes) {
    NSNumber *size = number((MAX(bytes, SmallestSurface) + Page - 1) / Page * Page);
    return IOSurfaceCreate([NSDictionary
        dictionaryWithObjectsAndKeys:size, @"IOSurfaceAllocSize", size, @"IOSurfaceWidth", size,
                                     @"IOSurfaceBytesPerRow", number(1), @"IOSurfaceHeight", number(1),
                                     @"IOSurfaceBytesPerElement", number(0), @"IOSurfacePixelFormat", nil]);
}

static void copy_rows(MLMultiArray *array, IOSurfaceRef surface, NSDictionary *port, Side side) {
    char *memory = begin_engine_access(surface);
    for (long row = 0; row < array->rows; row++) {
        char *own = (char *)[array dataPointer] + 2 * row * array->pitch;
        char *shared = memory + row * field(port, @"RowStride");
        memcpy(side == Inputs ? shared : own, side == Inputs ? own : shared, 2 * array->width);
    }
    end_engine_access(surface, NO);
}

@interface MLModel : StandinObject {
    id loaded;
}
@end

@implementation MLModel
+ (NSURL *)compileModelAtURL:(NSURL *)package error:(NSError **)error {
    require_pool();
    NSString *name = [[[NSProcessInfo processInfo] globallyUniqueString] stringByAppendingString:@".mlmodelc"];
    NSString *folder = [[NSString stringWithUTF8String:getenv("TMPDIR") ?: "/tmp"] stringByAppendingPathComponent:name];
    char message[MessageSize];
    if (standin_unpack([[package path] UTF8String], [folder UTF8String], message)) return [NSURL fileURLWithPath:folder];
    *error = make_error(@"com.apple.CoreML", 0, [NSString stringWithUTF8String:message], nil);
    return nil;
}

+ (id)modelWithContentsOfURL:(NSURL *)url configuration:(MLModelConfiguration *)settings error:(NSError **)error {
    require(settings->units == CPUAndNeuralEngine, @"the GPU must be ruled out");
    id program = [NSClassFromString(@"_ANEModel") modelAtURL:url key:@"Core ML"];
    NSDictionary *options = [NSDictionary
        dictionaryWithObjectsAndKeys:@"kANEFModelMIL", @"kANEFModelType", @"model.mil", @"kANEFNetPlistFilenameKey", nil];
    if (![client() compileModel:program options:options qos:QoS error:error]) return nil;
    if (![client() loadModel:program options:[NSDictionary dictionary] qos:QoS error:error]) return nil;
    MLModel *model = [[self new] autorelease];
    model->loaded = [program retain];
    return model;
}

- (void)dealloc {
    NSError *error = nil;
    [client() unloadModel:loaded options:[NSDictionary dictionary] qos:QoS error:&error];
    [loaded release];
    [super dealloc];
}

- (id)predictionFromFeatures:(MLDictionaryFeatureProvider *)features error:(NSError **)error {
    NSDictionary *status = [[[loaded modelAttributes] objectForKey:@"NetworkStatusList"] lastObject];
    NSDictionary *ports[] = {[[status objectForKey:@"LiveInputList"] lastObject],
                             [[status objectForKey:@"LiveOutputList"] lastObject]};
    MLMultiArray *input = [features featureValueForName:[ports[Inputs] objectForKey:@"Name"]];
    require([input isKindOfClass:[MLMultiArray class]], @"the model's input is missing");
    NSMutableArray *shape = [NSMutableArray array];
    for (NSString *axis in [@"Batches Channels Height Width" componentsSeparatedByString:@" "])
        [shape addObject:[ports[Outputs] objectForKey:axis]];
    MLMultiArray *output = [[[MLMultiArray alloc] initWithShape:shape dataType:Float16 error:error] autorelease];

    IOSurfaceRef surfaces[2];
    NSArray *objects[2];
    for (Side side = Inputs; side <= Outputs; side++) {
        surfaces[side] = make_surface(field(ports[side], @"Batches") * field(ports[side], @"BatchStride"));
        objects[side] = only([NSClassFromString(@"_ANEIOSurfaceObject") objectWithIOSurface:surfaces[side]]);
        CFRelease(surfaces[side]);
    }
    copy_rows(input, surfaces[Inputs], ports[Inputs], Inputs);
    id request = [_ANERequest requestWithInputs:objects[Inputs]
                                   inputIndices:only(number(0))
                                        outputs:objects[Outputs]
                                  outputIndices:only(number(0))
                                  weightsBuffer:nil
                                      perfStats:nil
                                 procedureIndex:number(0)];
    if (![client() evaluateWithModel:loaded options:[NSDictionary dictionary] request:request qos:QoS error:error])
        return nil;
    copy_rows(output, surfaces[Outputs], ports[Outputs], Outputs);
    NSString *name = [[[ports[Outputs] objectForKey:@"Name"] componentsSeparatedByString:@"@"] objectAtIndex:0];
    NSDictionary *values = [NSDictionary dictionaryWithObject:output forKey:name];
    return [[[MLDictionaryFeatureProvider alloc] initWithDictionary:values error:error] autorelease];
}
@end
