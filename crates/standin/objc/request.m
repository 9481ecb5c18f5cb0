// Requests, and what the driver does with one.

#import "standin.h"

enum { MostPorts = 255, SmallestSurface = 49152, WrongSymbols = 0x2, WrongSize = 0x1d };

@interface _ANEIOSurfaceObject : StandinObject {
@public
    IOSurfaceRef surface;
}
@end

@implementation _ANEIOSurfaceObject
+ (id)objectWithIOSurface:(IOSurfaceRef)wrapped {
    if (!wrapped) return nil;
    _ANEIOSurfaceObject *object = [[self new] autorelease];
    retain_surface(object->surface = wrapped);
    return object;
}

- (void)dealloc {
    CFRelease(surface);
    [super dealloc];
}
@end

static void require_array(NSArray *array, Class class, NSString *what) {
    require([array isKindOfClass:[NSArray class]], @"the %@ must be an array", what);
    for (id element in array) require([element isKindOfClass:class], @"the %@ must hold %@", what, class);
}

// Some projects report these limits and others run without them.
static BOOL has_harsh_ports(void) {
    const char *mode = getenv("STANDIN_PORTS") ?: "harsh";
    require(!strcmp(mode, "harsh") || !strcmp(mode, "lenient"), @"STANDIN_PORTS must be harsh or lenient");
    return strcmp(mode, "harsh") == 0;
}

static BOOL driver_error(NSError **error, int status) {
    NSString *description = [NSString stringWithFormat:@"status=0x%x : Program Inference error", status];
    return engine_error(error, 8, description);
}

void *_Block_copy(const void *block);
void _Block_release(const void *block);

// Faults that give plausible numbers and no error.
static void spoil(uint8_t *memory, Port port, BOOL has_glitched) {
    BOOL is_wrong = fault("wrong-result") || has_glitched;
    for (size_t byte = 1; is_wrong && byte < port.bytes; byte += 2) memory[byte] ^= 0x80;
    // Each row but the first starts one element late.
    size_t row = port.strides[3];
    for (size_t start = row; fault("skewed-rows") && start < port.bytes; start += row)
        memmove(memory + start + 2, memory + start, row - 2);
}

static void swap_last_two(void **memory, size_t count) {
    void *last = memory[count - 1];
    memory[count - 1] = memory[count - 2];
    memory[count - 2] = last;
}

@implementation _ANERequest
+ (id)requestWithInputs:(NSArray *)inputs
           inputIndices:(NSArray *)inputIndices
                outputs:(NSArray *)outputs
          outputIndices:(NSArray *)outputIndices
          weightsBuffer:(id)weightsBuffer
              perfStats:(NSArray *)perfStats
         procedureIndex:(NSNumber *)procedureIndex {
    require_array(inputs, [_ANEIOSurfaceObject class], @"inputs");
    require_array(outputs, [_ANEIOSurfaceObject class], @"outputs");
    require_array(inputIndices, [NSNumber class], @"input indices");
    require_array(outputIndices, [NSNumber class], @"output indices");
    require(!weightsBuffer && !perfStats, @"the weights buffer and the statistics must be nil");
    require([procedureIndex isKindOfClass:[NSNumber class]], @"the procedure index must be an NSNumber");
    _ANERequest *request = [[self new] autorelease];
    request->objects[Inputs] = [inputs retain];
    request->objects[Outputs] = [outputs retain];
    request->symbols[Inputs] = [inputIndices retain];
    request->symbols[Outputs] = [outputIndices retain];
    request->procedure = [procedureIndex retain];
    return request;
}

+ (id)requestWithInputs:(NSArray *)inputs
           inputIndices:(NSArray *)inputIndices
                outputs:(NSArray *)outputs
          outputIndices:(NSArray *)outputIndices
          weightsBuffer:(id)weightsBuffer
              perfStats:(NSArray *)perfStats
         procedureIndex:(NSNumber *)procedureIndex
           sharedEvents:(id)sharedEvents
      transactionHandle:(NSNumber *)transactionHandle {
    require([sharedEvents isKindOfClass:NSClassFromString(@"_ANESharedEvents")] && !transactionHandle,
            @"the events must be _ANESharedEvents, with no transaction");
    _ANERequest *request = [self requestWithInputs:inputs
                                      inputIndices:inputIndices
                                           outputs:outputs
                                     outputIndices:outputIndices
                                     weightsBuffer:weightsBuffer
                                         perfStats:perfStats
                                    procedureIndex:procedureIndex];
    request->events = [sharedEvents retain];
    return request;
}

- (void)setCompletionHandler:(void *)block {
    require(block && !handler, @"a request takes one handler");
    handler = _Block_copy(block);
}

- (id)perfStats {
    return statistics;
}

- (void)dealloc {
    if (handler) _Block_release(handler);
    [events release];
    [statistics release];
    for (Side side = Inputs; side <= Outputs; side++) {
        [objects[side] release];
        [symbols[side] release];
    }
    [procedure release];
    [super dealloc];
}

- (BOOL)validate {
    for (Side side = Inputs; side <= Outputs; side++) {
        NSUInteger ports = [objects[side] count];
        if (ports < 1 || ports > MostPorts || ports != [symbols[side] count]) return NO;
    }
    return YES;
}

// Puts one side's surfaces in symbol order, and returns the driver's status.
- (int)arrange:(IOSurfaceRef *)surfaces side:(Side)side function:(const Function *)function {
    size_t ports = standin_port_count(function, side), previous_size = 0;
    if ([objects[side] count] != ports) return WrongSymbols;
    for (size_t i = 0; i < ports; i++) {
        size_t symbol = [[symbols[side] objectAtIndex:i] longLongValue] - standin_first_symbol(function, side);
        if (symbol >= ports || surfaces[symbol]) return WrongSymbols;
        surfaces[symbol] = ((_ANEIOSurfaceObject *)[objects[side] objectAtIndex:i])->surface;
        size_t size = IOSurfaceGetAllocSize(surfaces[symbol]);
        if (size < standin_port(function, side, symbol).bytes) return WrongSize;
        if (has_harsh_ports() && (size < SmallestSurface || (i > 0 && size != previous_size)))
            return WrongSize;
        previous_size = size;
    }
    return 0;
}

- (BOOL)runProgram:(const Program *)program isFaulty:(BOOL)isFaulty error:(NSError **)error {
    if (fault("evaluate-fails")) return driver_error(error, WrongSize);
    if ([procedure longLongValue] >= standin_function_count(program)) return driver_error(error, WrongSymbols);
    const Function *function = standin_function(program, [procedure intValue]);

    // The inputs, then the outputs.
    IOSurfaceRef surfaces[2 * MostPorts] = {0};
    void *memory[2 * MostPorts];
    size_t inputs = [objects[Inputs] count], ports = inputs + [objects[Outputs] count];
    int status = [self arrange:surfaces side:Inputs function:function]
                     ?: [self arrange:surfaces + inputs side:Outputs function:function];
    if (status) return driver_error(error, status);
    for (size_t output = inputs; output < ports; output++)
        for (size_t other = 0; other < output; other++)
            if (surfaces[other] == surfaces[output]) return driver_error(error, WrongSymbols);

    if (holds_output(surfaces[0])) dawdle_if("slow-sharing");
    size_t begun = 0;
    while (begun < ports && (memory[begun] = begin_engine_access(surfaces[begun]))) begun++;
    char message[MessageSize];
    if (isFaulty && fault("swapped-ports") && has_harsh_ports() && inputs > 1) swap_last_two(memory, inputs);
    BOOL succeeded = begun == ports && standin_evaluate(function, memory, memory + inputs, message);
    BOOL has_glitched = strikes("glitch");
    for (size_t output = inputs; succeeded && isFaulty && output < ports; output++)
        spoil(memory[output], standin_port(function, Outputs, output - inputs), has_glitched);
    for (size_t port = 0; port < begun; port++) end_engine_access(surfaces[port], port >= inputs);

    require(begun == ports, @"a program was evaluated while one of its surfaces was locked");
    return succeeded || engine_error(error, 8, [NSString stringWithUTF8String:message]);
}
@end
