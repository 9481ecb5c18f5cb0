//! The private classes and methods that we use. Returned objects are `AnyObject` where we can check
//! their class, because a type encoding does not say which class it is.

use block2::Block;
use objc2::rc::Retained;
use objc2::runtime::{AnyClass, AnyObject, Bool, MessageReceiver};
use objc2_foundation::{NSArray, NSData, NSDictionary, NSError, NSNumber, NSString, NSURL};

use super::io_surface::Opaque;
use super::messaging::{Class, Method, Returned, encoding, private_class};

pub const BOTH_ROUTES: &[Class] = &[Device::CLASS, SurfaceObject::CLASS, RequestObject::CLASS];
pub const IN_MEMORY_ROUTE: &[Class] = &[Descriptor::CLASS, InMemoryModel::CLASS];
pub const CLIENT_ROUTE: &[Class] = &[Client::CLASS, ClientModel::CLASS];
pub const EVENTS: &[Class] = &[WaitEvent::CLASS, SignalEvent::CLASS, SharedEvents::CLASS];
pub const ALL: [&[Class]; 5] = [BOTH_ROUTES, IN_MEMORY_ROUTE, CLIENT_ROUTE, EVENTS, &[Statistics::CLASS]];

/// Classes and methods that programs run without. Ask [`Class::has`] before sending one.
pub const OPTIONAL: &[&str] = &[
    "aneArchitectureType",
    "isVirtualMachine",
    "numANEs",
    "numANECores",
    "purgeCompiledModel",
    "setDescriptor:",
    "queueDepth",
    "setCompletionHandler:",
    "perfStats",
    WITH_EVENTS,
    "_ANESharedWaitEvent",
    "_ANESharedSignalEvent",
    "_ANESharedEvents",
    "_ANEPerformanceStats",
];
pub const WITH_EVENTS: &str = "requestWithInputs:inputIndices:outputs:outputIndices:weightsBuffer:perfStats:\
                               procedureIndex:sharedEvents:transactionHandle:";

pub type Handler = Block<dyn Fn(Bool, *mut NSError)>;
pub type CallOptions = NSDictionary<NSString, AnyObject>;

/// `QOS_CLASS_DEFAULT`.
pub const QOS: u32 = 21;

/// From a file's path in the MIL text to its `offset` and `data`.
pub type Weights = NSDictionary<NSString, NSDictionary<NSString, AnyObject>>;
/// Where a method leaves an autoreleased error, if it cares to.
pub type ErrorSlot<'a> = &'a mut *mut NSError;

private_class! {
    Device = "_ANEDeviceInfo";
    + architecture() -> Option<Retained<AnyObject>> = [aneArchitectureType];
    + engines() -> u32 = [numANEs];
    + cores() -> u32 = [numANECores];
    + has_engine() -> bool = [hasANE];
    + is_virtual_machine() -> bool = [isVirtualMachine];
}

private_class! {
    Descriptor = "_ANEInMemoryModelDescriptor";
    + with_text(text: &NSData, weights: &Weights, options: Option<&NSData>) -> Option<Retained<Descriptor>>
        = [modelWithMILText:weights:optionsPlist:];
}

private_class! {
    InMemoryModel = "_ANEInMemoryModel";
    + with_descriptor(descriptor: &Descriptor) -> Option<Retained<InMemoryModel>>
        = [inMemoryModelWithDescriptor:];
    - identifier() -> Option<Retained<AnyObject>> = [hexStringIdentifier];
    - local_path() -> Option<Retained<AnyObject>> = [localModelPath];
    - is_compiled() -> bool = [compiledModelExists];
    - compile(qos: u32, options: &NSDictionary, error: ErrorSlot) -> bool = [compileWithQoS:options:error:];
    - load(qos: u32, options: &NSDictionary, error: ErrorSlot) -> bool = [loadWithQoS:options:error:];
    - attributes() -> Option<Retained<AnyObject>> = [modelAttributes];
    - evaluate(qos: u32, options: &NSDictionary, request: &RequestObject, error: ErrorSlot) -> bool
        = [evaluateWithQoS:options:request:error:];
    - unload(qos: u32, error: ErrorSlot) -> bool = [unloadWithQoS:error:];
    - purge() -> () = [purgeCompiledModel];
    - set_descriptor(descriptor: Option<&Descriptor>) -> () = [setDescriptor:];
    - queue_depth() -> i8 = [queueDepth];
}

private_class! {
    Client = "_ANEClient";
    + shared() -> Option<Retained<Client>> = [sharedConnection];
    - is_compiled(model: &ClientModel) -> bool = [compiledModelExistsFor:];
    - purge(model: &ClientModel) -> () = [purgeCompiledModel:];
    - compile(model: &ClientModel, options: &CallOptions, qos: u32, error: ErrorSlot) -> bool
        = [compileModel:options:qos:error:];
    - load(model: &ClientModel, options: &CallOptions, qos: u32, error: ErrorSlot) -> bool
        = [loadModel:options:qos:error:];
    - evaluate(model: &ClientModel, options: &CallOptions, request: &RequestObject, qos: u32, error: ErrorSlot)
        -> bool = [evaluateWithModel:options:request:qos:error:];
    - unload(model: &ClientModel, options: &CallOptions, qos: u32, error: ErrorSlot) -> bool
        = [unloadModel:options:qos:error:];
}

private_class! {
    ClientModel = "_ANEModel";
    + at(folder: &NSURL, key: &NSString) -> Option<Retained<ClientModel>> = [modelAtURL:key:];
    - attributes() -> Option<Retained<AnyObject>> = [modelAttributes];
    - queue_depth() -> i8 = [queueDepth];
}

private_class! {
    SurfaceObject = "_ANEIOSurfaceObject";
    + with_surface(surface: *mut Opaque) -> Option<Retained<SurfaceObject>> = [objectWithIOSurface:];
}

private_class! {
    RequestObject = "_ANERequest";
    + with_surfaces(
        inputs: &NSArray<SurfaceObject>,
        input_symbols: &NSArray<NSNumber>,
        outputs: &NSArray<SurfaceObject>,
        output_symbols: &NSArray<NSNumber>,
        weights: Option<&SurfaceObject>,
        statistics: Option<&NSArray>,
        procedure: &NSNumber
    ) -> Option<Retained<RequestObject>>
        = [requestWithInputs:inputIndices:outputs:outputIndices:weightsBuffer:perfStats:procedureIndex:];
    + with_events(
        inputs: &NSArray<SurfaceObject>,
        input_symbols: &NSArray<NSNumber>,
        outputs: &NSArray<SurfaceObject>,
        output_symbols: &NSArray<NSNumber>,
        weights: Option<&SurfaceObject>,
        statistics: Option<&NSArray>,
        procedure: &NSNumber,
        events: &SharedEvents,
        transaction: Option<&NSNumber>
    ) -> Option<Retained<RequestObject>> = [
        requestWithInputs:inputIndices:outputs:outputIndices:weightsBuffer:perfStats:procedureIndex:
        sharedEvents:transactionHandle:
    ];
    - is_valid() -> bool = [validate];
    - set_handler(handler: &Handler) -> () = [setCompletionHandler:];
    - statistics() -> Option<Retained<AnyObject>> = [perfStats];
}

private_class! {
    Statistics = "_ANEPerformanceStats";
    - nanoseconds() -> u64 = [hwExecutionTime];
}

private_class! {
    WaitEvent = "_ANESharedWaitEvent";
    + with(value: u64, event: &AnyObject, kind: u64) -> Option<Retained<AnyObject>>
        = [waitEventWithValue:sharedEvent:eventType:];
}

private_class! {
    SignalEvent = "_ANESharedSignalEvent";
    + with(value: u64, symbol: u32, kind: i64, event: &AnyObject) -> Option<Retained<AnyObject>>
        = [signalEventWithValue:symbolIndex:eventType:sharedEvent:];
}

private_class! {
    SharedEvents = "_ANESharedEvents";
    + with(signals: &NSArray, waits: &NSArray) -> Option<Retained<SharedEvents>>
        = [sharedEventsWithSignalEvents:waitEvents:];
}
