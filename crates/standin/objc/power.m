// IOReport. Each evaluation costs 2 mJ, and spends three ticks on and one off.
#import "standin.h"

static long evaluations;

void draw_power(void) { __atomic_add_fetch(&evaluations, 1, __ATOMIC_RELAXED); }

static NSDictionary *channel(NSString *name, NSString *unit, long value) {
    return [NSDictionary
        dictionaryWithObjectsAndKeys:name, @"name", unit, @"unit", [NSNumber numberWithLong:value], @"value", nil];
}

NSDictionary *IOReportCopyChannelsInGroup(NSString *group, id subgroup, uint64_t a, uint64_t b, uint64_t c) {
    require_pool();
    return [group isEqual:@"PMP"] ? nil : [[NSDictionary alloc] initWithObjectsAndKeys:group, @"group", nil];
}

id IOReportCreateSubscription(void *unused, NSMutableDictionary *channels, id *granted, uint64_t zero, id none) {
    require([channels isKindOfClass:[NSMutableDictionary class]], @"the channels must be mutable");
    return fault("no-ioreport") || [[channels objectForKey:@"group"] isEqual:@"ANE"] ? nil : [StandinObject new];
}

NSDictionary *IOReportCreateSamples(id subscription, NSDictionary *channels, id none) {
    return [channel([channels objectForKey:@"group"], @"", evaluations) retain];
}

NSDictionary *IOReportCreateSamplesDelta(NSDictionary *earlier, NSDictionary *later, id none) {
    long runs = [[later objectForKey:@"value"] longValue] - [[earlier objectForKey:@"value"] longValue];
    long drawn = fault("no-energy") ? 0 : runs;
    NSArray *items = [[later objectForKey:@"name"] isEqual:@"Energy Model"]
                         ? [NSArray arrayWithObjects:channel(@"ANE0_0", @"mJ ", drawn),
                                                     channel(@"ANE0_1", @"uJ", 1000 * drawn),
                                                     channel(@"BACKPLANE", @"mJ", 999), nil]
                         : [NSArray arrayWithObject:channel(@"ANE0", @"ticks", runs)];
    return [[NSDictionary alloc] initWithObjectsAndKeys:items, @"IOReportChannels", nil];
}

NSString *IOReportChannelGetChannelName(NSDictionary *item) { return [item objectForKey:@"name"]; }

NSString *IOReportChannelGetUnitLabel(NSDictionary *item) { return [item objectForKey:@"unit"]; }

int32_t IOReportStateGetCount(NSDictionary *item) {
    return [IOReportChannelGetUnitLabel(item) isEqual:@"ticks"] ? 2 : 0;
}

int64_t IOReportSimpleGetIntegerValue(NSDictionary *item, int32_t zero) {
    return IOReportStateGetCount(item) ? INT64_MIN : [[item objectForKey:@"value"] longValue];
}

NSString *IOReportStateGetNameForIndex(NSDictionary *item, int32_t index) { return index ? @"ON" : @"OFF"; }

int64_t IOReportStateGetResidency(NSDictionary *item, int32_t index) {
    return [[item objectForKey:@"value"] longValue] * (index ? 3 : 1);
}
