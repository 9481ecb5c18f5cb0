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
    for (int axis = 0; axis < 2 && fault("bare-interface"); axis++) {
        if (port.extents[axis] > 1) continue;
        [entry removeObjectForKey:extents[axis]];
        [entry removeObjectForKey:strides[axis]];
    }
    if (fault("overlapping-rows")) [entry setObject:number(1) forKey:@"PlaneStride"];
    return entry;
}

// Each list has an order of its own, so that matching them by position goes wrong.
static void describe_side(const Function *function, Side side, NSMutableArray *names,
                          NSMutableDictionary *procedure, NSMutableDictionary *status) {
    NSMutableArray *indices = [NSMutableArray array], *live = [NSMutableArray array];
    size_t ports = standin_port_count(function, side);
    for (size_t index = 0; index < ports; index++) {
        Port port = standin_port(function, side, index);
        NSString *name = [NSString stringWithFormat:@"%s%s", port.name, side == Outputs ? "@output" : ""];
        [names addObject:name];
        [indices addObject:number(standin_first_symbol(function, side) + (index + 1) % ports)];
        [live insertObject:live_entry(port, name) atIndex:0];
    }
    NSString *word = side == Inputs ? @"Input" : @"Output";
    [procedure setObject:indices forKey:[NSString stringWithFormat:@"ANEFModel%@SymbolIndexArray", word]];
    [status setObject:live forKey:[NSString stringWithFormat:@"Live%@List", word]];
}

NSDictionary *model_attributes(const Program *program) {
    NSMutableArray *names[] = {[NSMutableArray array], [NSMutableArray array]};
    NSMutableArray *procedures = [NSMutableArray array], *statuses = [NSMutableArray array];
    NSMutableDictionary *numbers = [NSMutableDictionary dictionary];
    for (size_t index = 0; index < standin_function_count(program); index++) {
        const Function *function = standin_function(program, index);
        NSString *name = [NSString stringWithUTF8String:standin_function_name(function)];
        NSMutableDictionary *procedure = [NSMutableDictionary dictionary];
        NSMutableDictionary *status = [NSMutableDictionary dictionary];
        for (Side side = Inputs; side <= Outputs; side++)
            describe_side(function, side, names[side], procedure, status);
        [status setObject:name forKey:@"Name"];
        [procedure setObject:number(index) forKey:@"ANEFModelProcedureID"];
        [numbers setObject:number(index) forKey:name];
        [procedures addObject:procedure];
        [statuses insertObject:status atIndex:0];
    }
    NSDictionary *description = [NSDictionary
        dictionaryWithObjectsAndKeys:names[Inputs], @"kANEFModelInputSymbolsArrayKey",
                                     names[Outputs], @"kANEFModelOutputSymbolsArrayKey",
                                     procedures, @"ANEFModelProcedures",
                                     numbers, @"kANEFModelProcedureNameToIDMapKey", nil];
    return [NSDictionary
        dictionaryWithObjectsAndKeys:description, @"ANEFModelDescription",
                                     statuses, @"NetworkStatusList", nil];
}
