//! The private classes and methods that we use. Returned objects are `AnyObject` where we can check
//! their class, because a type encoding does not say which class it is.

use objc2::rc::Retained;
use objc2::runtime::{AnyClass, AnyObject, MessageReceiver};
use objc2_foundation::{NSArray, NSData, NSDictionary, NSError, NSNumber, NSString};

use super::io_surface::Opaque;
use super::messaging::{Class, Method, Returned, private_class};

pub const IN_MEMORY_ROUTE: &[Class] =
    &[DeviceInfo::CLASS, Descriptor::CLASS, InMemoryModel::CLASS, SurfaceObject::CLASS, RequestObject::CLASS];

/// `QOS_CLASS_DEFAULT`.
pub const QOS: u32 = 21;

/// From a file's path in the MIL text to its `offset` and `data`.
pub type Weights = NSDictionary<NSString, NSDictionary<NSString, AnyObject>>;
/// Where a method leaves an autoreleased error, if it cares to.
pub type ErrorSlot<'a> = &'a mut *mut NSError;

private_class! {
    DeviceInfo = "_ANEDeviceInfo";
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
    - is_valid() -> bool = [validate];
}
