// The `modelAttributes` of a loaded program.

#import "standin.h"

static NSNumber *number(size_t value) { return [NSNumber numberWithUnsignedLongLong:value]; }

static NSDictionary *live_entry(Port port, NSString *symbol) {
    NSString *extents[] = {@"Batches", @"Depth", @"Channels", @"Height", @"Width"};
    NSString *strides[] = {@"BatchStride", @"DepthStride", @"PlaneStride", @"RowStride"};
    NSMutableDictionary *entry = [NSMutableDictionary dictionary];
    [entry setObject:symbol forKey:@"Name"];
    [entry setObject:symbol forKey:@"Symbol"];
    [entry setObject:[NSString stringWithUTF8String:port.type] forKey:@"Type"];
    for (int axis = 0; axis < 5; axis++) [entry setObject:number(port.extents[axis]) forKey:extents[axis]];
    for (int axis = 0; axis < 4; axis++) [entry setObject:number(port.strides[axis]) forKey:strides[axis]];
    if (fault("overlapping-rows")) [entry setObject:number(1) forKey:@"PlaneStride"];
    return entry;
}

NSDictionary *model_attributes(const Program *program) {
    NSMutableDictionary *procedure = [NSMutableDictionary dictionary];
    NSMutableDictionary *description = [NSMutableDictionary dictionary];
    NSMutableDictionary *status = [NSMutableDictionary dictionary];
    for (Side side = Inputs; side <= Outputs; side++) {
        NSMutableArray *names = [NSMutableArray array], *indices = [NSMutableArray array];
        NSMutableArray *live = [NSMutableArray array];
        size_t ports = standin_port_count(program, side);
        // Each list has an order of its own, so that matching them by position goes wrong.
        for (size_t symbol = 0; symbol < ports; symbol++) {
            Port port = standin_port(program, side, symbol);
            NSString *name = [NSString stringWithFormat:@"%s%s", port.name, side == Outputs ? "@output" : ""];
            [names addObject:name];
            [indices addObject:number((symbol + 1) % ports)];
            [live insertObject:live_entry(port, name) atIndex:0];
        }
        NSString *word = side == Inputs ? @"Input" : @"Output";
        [description setObject:names forKey:[NSString stringWithFormat:@"kANEFModel%@SymbolsArrayKey", word]];
        [procedure setObject:indices forKey:[NSString stringWithFormat:@"ANEFModel%@SymbolIndexArray", word]];
        [status setObject:live forKey:[NSString stringWithFormat:@"Live%@List", word]];
    }
    [status setObject:@"main" forKey:@"Name"];
    [procedure setObject:number(0) forKey:@"ANEFModelProcedureID"];
    [description setObject:[NSArray arrayWithObject:procedure] forKey:@"ANEFModelProcedures"];
    [description setObject:[NSDictionary dictionaryWithObject:number(0) forKey:@"main"]
                    forKey:@"kANEFModelProcedureNameToIDMapKey"];
    NSArray *statuses = [NSArray arrayWithObject:status];
    return [NSDictionary
        dictionaryWithObjectsAndKeys:description, @"ANEFModelDescription",
                                     statuses, @"NetworkStatusList", nil];
}
