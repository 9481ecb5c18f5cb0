// Shared events, and an event that stands in for Metal's.
#import "standin.h"
#include <unistd.h>

@interface StandinEvent : StandinObject {
    uint64_t value;
}
@end

@implementation StandinEvent
- (unsigned int)eventPort {
    return 1;
}
- (uint64_t)signaledValue {
    return __atomic_load_n(&value, __ATOMIC_SEQ_CST);
}
- (void)setSignaledValue:(uint64_t)given {
    __atomic_store_n(&value, given, __ATOMIC_SEQ_CST);
}
@end

@interface EventUse : StandinObject {
  @public
    StandinEvent *event;
    uint64_t value;
}
@end

@implementation EventUse
+ (id)of:(id)given value:(uint64_t)wanted {
    require([given isKindOfClass:[StandinEvent class]], @"the event must be a shared event");
    EventUse *use = [[self new] autorelease];
    use->event = [given retain];
    use->value = wanted;
    return use;
}
- (void)dealloc {
    [event release];
    [super dealloc];
}
@end

@interface _ANESharedWaitEvent : EventUse
@end

@implementation _ANESharedWaitEvent
+ (id)waitEventWithValue:(uint64_t)wanted sharedEvent:(id)given eventType:(uint64_t)type {
    require(type == 0, @"the event type must be 0");
    return [self of:given value:wanted];
}
@end

@interface _ANESharedSignalEvent : EventUse
@end

@implementation _ANESharedSignalEvent
+ (id)signalEventWithValue:(uint64_t)wanted
               symbolIndex:(unsigned int)symbol
                 eventType:(int64_t)type
               sharedEvent:(id)given {
    require(type == 0 && symbol == 0, @"the event type and the symbol index must be 0");
    return [self of:given value:wanted];
}
@end

@interface _ANESharedEvents : StandinObject {
  @public
    NSArray *signals, *waits;
}
@end

@implementation _ANESharedEvents
+ (id)sharedEventsWithSignalEvents:(NSArray *)toSignal waitEvents:(NSArray *)toAwait {
    for (id use in toSignal) require([use isKindOfClass:[_ANESharedSignalEvent class]], @"not a signal event");
    for (id use in toAwait) require([use isKindOfClass:[_ANESharedWaitEvent class]], @"not a wait event");
    _ANESharedEvents *events = [[self new] autorelease];
    events->signals = [toSignal retain];
    events->waits = [toAwait retain];
    return events;
}
- (void)dealloc {
    [signals release];
    [waits release];
    [super dealloc];
}
@end

void await_events(id events) {
    for (EventUse *use in events ? ((_ANESharedEvents *)events)->waits : nil)
        while ([use->event signaledValue] < use->value) usleep(100);
}

void signal_events(id events) {
    for (EventUse *use in events ? ((_ANESharedEvents *)events)->signals : nil)
        [use->event setSignaledValue:use->value];
}
