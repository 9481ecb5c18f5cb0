//! Typed messages to private classes. One declaration yields both the call and its check against the
//! running system, so no method can be sent without having been listed for verification.

use std::ffi::CString;

use anekit_mil::{Error, Result};
use objc2::Message;
use objc2::encode::{EncodeArguments, EncodeReturn};
use objc2::rc::Retained;
use objc2::runtime::{AnyClass, Bool, Sel, VerificationError};

use super::classes::OPTIONAL;
use crate::SelectorCheck;

pub struct Class {
    pub name: &'static str,
    pub class_methods: &'static [Method],
    pub instance_methods: &'static [Method],
}

pub struct Method {
    pub selector: fn() -> Sel,
    pub verify: fn(&AnyClass, Sel) -> Result<(), VerificationError>,
    pub encoding: fn() -> String,
}

pub fn encoding<A: EncodeArguments, R: EncodeReturn>() -> String {
    let arguments: Vec<_> = A::ENCODINGS.iter().map(ToString::to_string).collect();
    format!("{} ({})", R::ENCODING_RETURN, arguments.join(", "))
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

macro_rules! returned_as_is {
($($ty:ty),+) => {
        $(impl Returned for $ty {
            type Raw = Self;

            unsafe fn from_raw(raw: Self) -> Self {
                raw
            }
        })+
};
}
returned_as_is!((), i8, u32, u64);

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

        #[allow(clippy::too_many_arguments)]
        impl $type {
            pub const CLASS: Class = Class {
                name: $name,
                class_methods: &[$(Method {
                    selector: || objc2::sel!($($class_selector)+),
                    verify: AnyClass::verify_sel::<($($parameter_type,)*), <$result as Returned>::Raw>,
                    encoding: encoding::<($($parameter_type,)*), <$result as Returned>::Raw>,
                }),*],
                instance_methods: &[$(Method {
                    selector: || objc2::sel!($($selector)+),
                    verify: AnyClass::verify_sel::<($($argument_type,)*), <$answer as Returned>::Raw>,
                    encoding: encoding::<($($argument_type,)*), <$answer as Returned>::Raw>,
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

/// Checks that each class exists and that each method we cannot do without has the types we declared.
pub fn verify(classes: &[Class]) -> Result<()> {
    let checks = classes.iter().flat_map(Class::checks).filter(|check| !check.is_optional);
    let mut differences: Vec<_> = checks
        .filter_map(|check| match check.difference? {
            missing if missing.starts_with("class ") => Some(missing),
            difference => Some(format!("{}: {difference}", check.method)),
        })
        .collect();
    differences.dedup();
    if differences.is_empty() {
        return Ok(());
    }
    Err(Error::system(format!(
        "this version of macOS has changed the Neural Engine's private interface ({})",
        differences.join("; ")
    )))
}

impl Class {
    pub fn checks(&self) -> Vec<SelectorCheck> {
        let name = self.name;
        let class = CString::new(name).ok().and_then(|name| AnyClass::get(&name));
        let class_methods =
            self.class_methods.iter().map(|method| ('+', class.map(AnyClass::metaclass), method));
        let instance_methods = self.instance_methods.iter().map(|method| ('-', class, method));
        let check = |(sign, owner, method): (char, Option<&AnyClass>, &Method)| {
            let selector = (method.selector)();
            SelectorCheck {
                method: format!("{sign}[{name} {selector}]"),
                expected: (method.encoding)(),
                is_optional: OPTIONAL
                    .iter()
                    .any(|optional| *optional == name || *optional == selector.to_string()),
                difference: match owner {
                    Some(owner) => (method.verify)(owner, selector).err().map(|error| error.to_string()),
                    None => Some(format!("class {name} is missing")),
                },
            }
        };
        class_methods.chain(instance_methods).map(check).collect()
    }

    /// Whether an optional method is there, with the types we declared.
    pub fn has(&self, selector: &str) -> bool {
        let ending = format!(" {selector}]");
        self.checks().iter().any(|check| check.method.ends_with(&ending) && check.difference.is_none())
    }
}
