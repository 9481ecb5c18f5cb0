// `_ANEClient` and `_ANEModel`. The cache goes by folder and key, and never looks at the files.
#import "standin.h"

@interface _ANEPerformanceStats : StandinObject
@end

@implementation _ANEPerformanceStats
- (uint64_t)hwExecutionTime {
    return 12345;
}
@end

@interface _ANEModel : StandinObject {
  @public
    NSString *folder, *key;
    LoadedProgram *loaded;
    BOOL has_counters;
}
@end

@implementation _ANEModel

+ (id)modelAtURL:(NSURL *)url key:(NSString *)given {
    require([url isKindOfClass:[NSURL class]] && [url isFileURL], @"a model needs the file URL of a folder");
    require([given isKindOfClass:[NSString class]], @"a model's key must be a string");
    _ANEModel *model = [[self new] autorelease];
    model->folder = [[url path] retain];
    model->key = [digest([[model->folder stringByAppendingString:given] dataUsingEncoding:NSUTF8StringEncoding]) retain];
    return model;
}

- (void)dealloc {
    [folder release];
    [key release];
    [loaded release];
    [super dealloc];
}

- (NSData *)file:(NSString *)name {
    return [NSData dataWithContentsOfFile:[folder stringByAppendingPathComponent:name]];
}

- (NSData *)text {
    NSData *text = [self file:@"model.mil"];
    require(text != nil, @"the folder must hold model.mil while its model is in use");
    return text;
}

- (NSDictionary *)modelAttributes {
    require_pool();
    return loaded ? model_attributes(loaded->program) : [NSDictionary dictionary];
}

- (signed char)queueDepth {
    return loaded ? QueueDepth : 0;
}

@end

@interface _ANEClient : NSObject
@end

static _ANEClient *connection;

static void require_model(_ANEModel *model) {
    require_pool();
    require([model isKindOfClass:[_ANEModel class]], @"the model must be an _ANEModel");
}

static BOOL wants_counters(NSDictionary *options) {
    return [options count] && [[options objectForKey:@"kANEFPerformanceStatsMask"] intValue] == 15;
}

@implementation _ANEClient

+ (void)initialize {
    connection = [self new];
}

+ (id)sharedConnection {
    require_pool();
    return connection;
}

- (BOOL)compiledModelExistsFor:(_ANEModel *)model {
    require_model(model);
    return is_cached(model->key) || fault("stale-cache");
}

- (void)purgeCompiledModel:(_ANEModel *)model {
    require_model(model);
    purge(model->key);
}

- (BOOL)compileModel:(_ANEModel *)model options:(NSDictionary *)options qos:(unsigned int)qos error:(NSError **)error {
    require_call(qos, options, error);
    require_model(model);
    require([[options objectForKey:@"kANEFModelType"] isEqual:@"kANEFModelMIL"] &&
                [[options objectForKey:@"kANEFNetPlistFilenameKey"] isEqual:@"model.mil"],
            @"the options must say that the model is model.mil");
    return compile_program(model->key, [model text], [model file:@"weights/weight.bin"], error);
}

- (BOOL)loadModel:(_ANEModel *)model options:(NSDictionary *)options qos:(unsigned int)qos error:(NSError **)error {
    require_call(qos, options, error);
    require(!model->loaded, @"a model may be loaded only once");
    require([self compiledModelExistsFor:model], @"a model was loaded before it was compiled");
    if (!is_cached(model->key)) return engine_error(error, 4, @"the cached program is spoilt");
    NSData *weights = [model file:@"weights/weight.bin"];
    model->loaded = [[LoadedProgram withText:[model text] weights:weights error:error] retain];
    model->has_counters = wants_counters(options);
    return model->loaded != nil;
}

- (BOOL)evaluateWithModel:(_ANEModel *)model
                  options:(NSDictionary *)options
                  request:(_ANERequest *)request
                      qos:(unsigned int)qos
                    error:(NSError **)error {
    require_call(qos, options, error);
    require_model(model);
    require(model->loaded != nil, @"only a loaded model may be evaluated");
    if (model->has_counters && wants_counters(options) && !request->statistics)
        request->statistics = [_ANEPerformanceStats new];
    return [model->loaded evaluate:request error:error];
}

- (BOOL)unloadModel:(_ANEModel *)model options:(NSDictionary *)options qos:(unsigned int)qos error:(NSError **)error {
    require_call(qos, options, error);
    require_model(model);
    require(model->loaded != nil, @"only a loaded model may be unloaded");
    [model text];
    [model->loaded unload];
    [model->loaded release];
    model->loaded = nil;
    return YES;
}

@end
