//! What the framework on this Mac looks like. None of it needs an engine, so it also works in a virtual machine.

use anekit_mil::Result;
use objc2::runtime::{AnyClass, Method};
use objc2_foundation::NSString;

use super::classes::{ALL, Device};
use super::library::Library;
use super::messaging::Class;
use super::{FRAMEWORK, pool};
use crate::{ClassListing, DeviceInfo, SelectorCheck};

fn with_framework<T>(look: impl FnOnce() -> T) -> Result<T> {
    pool::call("look at the Neural Engine's framework", || Library::open(FRAMEWORK).map(|_| look()))
}

pub fn device_info() -> DeviceInfo {
    let has = |selector| Device::CLASS.has(selector);
    let count = |count: u32| (count > 0).then_some(count);
    // SAFETY: each method is verified just before it is sent, and a pool is in place.
    let info = with_framework(|| unsafe {
        // Without an engine, the counts are a table's defaults.
        let has_engine = has("hasANE") && Device::has_engine();
        DeviceInfo {
            architecture: has("aneArchitectureType")
                .then(|| Some(Device::architecture()?.downcast::<NSString>().ok()?.to_string()))
                .flatten(),
            cores: (has_engine && has("numANECores")).then(|| count(Device::cores())).flatten(),
            engines: (has_engine && has("numANEs")).then(|| count(Device::engines())).flatten(),
            is_virtual_machine: has("isVirtualMachine").then(|| Device::is_virtual_machine()),
        }
    });
    info.unwrap_or_default()
}

pub fn selectors() -> Result<Vec<SelectorCheck>> {
    with_framework(|| ALL.into_iter().flatten().flat_map(Class::checks).collect())
}

pub fn classes() -> Result<Vec<ClassListing>> {
    let describe = |sign: char, method: &Method| {
        let arguments = (2..method.arguments_count()).filter_map(|index| method.argument_type(index));
        let arguments: Vec<_> = arguments.map(|ty| ty.to_string_lossy().into_owned()).collect();
        (
            format!("{sign}{}", method.name()),
            format!("{} ({})", method.return_type().to_string_lossy(), arguments.join(", ")),
        )
    };
    let list = |class: &AnyClass| {
        let mut methods = Vec::new();
        for (sign, owner) in [('+', class.metaclass()), ('-', class)] {
            methods.extend(owner.instance_methods().iter().map(|method| describe(sign, method)));
        }
        methods.sort();
        ClassListing { name: class.name().to_string_lossy().into(), methods }
    };
    with_framework(|| {
        let is_ours = |class: &&AnyClass| class.name().to_bytes().starts_with(b"_ANE");
        let mut listings: Vec<_> = AnyClass::classes().iter().copied().filter(is_ours).map(list).collect();
        listings.sort_by(|left, right| left.name.cmp(&right.name));
        listings
    })
}
