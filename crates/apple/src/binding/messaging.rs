//! Typed messages to private classes. One declaration yields both the call and its check against the
//! running system, so no method can be sent without having been listed for verification.

use std::ffi::CString;

use anekit_mil::{Error, Result};
use objc2::Message;
use objc2::encode::EncodeReturn;
use objc2::rc::Retained;
use objc2::runtime::{AnyClass, Bool, Sel, VerificationError};

pub struct Class {
    pub name: &'static str,
    pub class_methods: &'static [Method],
    pub instance_methods: &'static [Method],
}

pub struct Method {
    pub selector: fn() -> Sel,
    pub verify: fn(&AnyClass, Sel) -> Result<(), VerificationError>,
}

/// A Rust type for what a method returns.
pub trait Returned {
    type Raw: EncodeReturn;

    /// # Safety
    ///
    /// An object must be nil or alive, and not owned by the caller.
    unsafe fn from_raw(raw: Self::Raw) -> Self;
}

impl Returned for bool {
    /// `BOOL` is `_Bool` on arm64 and `signed char` on x86_64.
    type Raw = Bool;

    unsafe fn from_raw(raw: Bool) -> Self {
        raw.as_bool()
    }
}

impl<T: Message> Returned for Option<Retained<T>> {
    type Raw = *mut T;

    unsafe fn from_raw(raw: *mut T) -> Self {
        // SAFETY: the caller vouches for the pointer.
        unsafe { Retained::retain(raw) }
    }
}

/// Declares a class and the methods we use. None may be of a family that returns an owned object, such
/// as `init` or `copy`. To call one safely, [`verify`] the class first and hold an autorelease pool.
macro_rules! private_class {
    (
        $type:ident = $name:literal;
        $(+ $function:ident($($parameter:ident: $parameter_type:ty),*) -> $result:ty
            = [$($class_selector:tt)+];)*
        $(- $method:ident($($argument:ident: $argument_type:ty),*) -> $answer:ty = [$($selector:tt)+];)*
    ) => {
        objc2::extern_class!(
            #[unsafe(super(objc2::runtime::NSObject))]
            #[name = $name]
            pub struct $type;
        );

        impl $type {
            pub const CLASS: Class = Class {
                name: $name,
                class_methods: &[$(Method {
                    selector: || objc2::sel!($($class_selector)+),
                    verify: AnyClass::verify_sel::<($($parameter_type,)*), <$result as Returned>::Raw>,
                }),*],
                instance_methods: &[$(Method {
                    selector: || objc2::sel!($($selector)+),
                    verify: AnyClass::verify_sel::<($($argument_type,)*), <$answer as Returned>::Raw>,
                }),*],
            };

            $(pub unsafe fn $function($($parameter: $parameter_type),*) -> $result {
                let class = <Self as objc2::ClassType>::class();
                let selector = objc2::sel!($($class_selector)+);
                // SAFETY: the caller has verified these very types, and the result is not owned.
                unsafe { Returned::from_raw(class.send_message(selector, ($($parameter,)*))) }
            })*

            $(pub unsafe fn $method(&self, $($argument: $argument_type),*) -> $answer {
                // SAFETY: the caller has verified these very types, and the result is not owned.
                unsafe { Returned::from_raw(self.send_message(objc2::sel!($($selector)+), ($($argument,)*))) }
            })*
        }
    };
}
pub(super) use private_class;

/// Checks that each class exists and that each of its methods has the types we declared.
pub fn verify(classes: &[Class]) -> Result<()> {
    let differences: Vec<_> = classes.iter().flat_map(differences).collect();
    if differences.is_empty() {
        return Ok(());
    }
    Err(Error::system(format!(
        "this version of macOS has changed the Neural Engine's private interface ({})",
        differences.join("; ")
    )))
}

fn differences(expected: &Class) -> Vec<String> {
    let name = expected.name;
    let Some(class) = CString::new(name).ok().and_then(|name| AnyClass::get(&name)) else {
        return vec![format!("class {name} is missing")];
    };
    let class_methods = expected.class_methods.iter().map(|method| ('+', class.metaclass(), method));
    let instance_methods = expected.instance_methods.iter().map(|method| ('-', class, method));
    class_methods
        .chain(instance_methods)
        .filter_map(|(sign, owner, method)| {
            let selector = (method.selector)();
            let difference = (method.verify)(owner, selector).err()?;
            Some(format!("{sign}[{name} {selector}]: {difference}"))
        })
        .collect()
}
