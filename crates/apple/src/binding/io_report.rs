//! The engine's energy and time in each state, from IOReport, which needs no root. Channel names and units
//! differ between Macs, so they are found at run time.

use anekit_mil::{Error, Result};
use objc2::msg_send;
use objc2::rc::Retained;
use objc2::runtime::AnyObject;
use objc2_foundation::{NSArray, NSDictionary, NSString};

use super::library::Library;
use super::pool::{self, Kept};
use crate::Channel;

const ENERGY: &str = "Energy Model";
/// Each has a subscription of its own, as a Mac may refuse some.
const GROUPS: [&str; 4] = [ENERGY, "SoC Stats", "ANE", "PMP"];
const ACTION: &str = "read the engine's power counters";

/// Core Foundation's objects are Objective-C objects too. Those from `Copy` and `Create` are ours to release.
type Raw = *mut AnyObject;
type Maybe<'a> = Option<&'a AnyObject>;
type Name = unsafe extern "C" fn(&AnyObject) -> *mut NSString;

struct Functions {
    channels: unsafe extern "C" fn(&NSString, Maybe, u64, u64, u64) -> Raw,
    subscribe: unsafe extern "C" fn(Maybe, &AnyObject, &mut Raw, u64, Maybe) -> Raw,
    sample: unsafe extern "C" fn(&AnyObject, &AnyObject, Maybe) -> Raw,
    delta: unsafe extern "C" fn(&AnyObject, &AnyObject, Maybe) -> Raw,
    name: Name,
    unit: Name,
    value: unsafe extern "C" fn(&AnyObject, i32) -> i64,
    states: unsafe extern "C" fn(&AnyObject) -> i32,
    state_name: unsafe extern "C" fn(&AnyObject, i32) -> *mut NSString,
    residency: unsafe extern "C" fn(&AnyObject, i32) -> i64,
}

struct Subscription {
    group: &'static str,
    handle: Kept<AnyObject>,
    channels: Kept<AnyObject>,
    last: Kept<AnyObject>,
}

pub struct Meter {
    functions: Functions,
    subscriptions: Vec<Subscription>,
}

// SAFETY: subscriptions and samples belong to no thread, and are only used through `&mut self`.
unsafe impl Send for Meter {}
// SAFETY: other modules can do nothing with a shared reference, as `read` is the one method that they can call.
unsafe impl Sync for Meter {}
// So that code which holds a meter compiles alike on a Mac and elsewhere, where it has no fields.
impl std::panic::UnwindSafe for Meter {}
impl std::panic::RefUnwindSafe for Meter {}

impl Meter {
    pub fn start() -> Result<Self> {
        let library = Library::open("/usr/lib/libIOReport.dylib")?;
        // SAFETY: the fields have the prototypes that several monitors call these functions by.
        let functions = unsafe {
            Functions {
                channels: library.symbol(c"IOReportCopyChannelsInGroup")?,
                subscribe: library.symbol(c"IOReportCreateSubscription")?,
                sample: library.symbol(c"IOReportCreateSamples")?,
                delta: library.symbol(c"IOReportCreateSamplesDelta")?,
                name: library.symbol(c"IOReportChannelGetChannelName")?,
                unit: library.symbol(c"IOReportChannelGetUnitLabel")?,
                value: library.symbol(c"IOReportSimpleGetIntegerValue")?,
                states: library.symbol(c"IOReportStateGetCount")?,
                state_name: library.symbol(c"IOReportStateGetNameForIndex")?,
                residency: library.symbol(c"IOReportStateGetResidency")?,
            }
        };
        let subscriptions: Vec<_> = pool::call(ACTION, || {
            Ok(GROUPS.into_iter().filter_map(|group| functions.subscription(group)).collect())
        })?;
        if subscriptions.is_empty() {
            return Err(Error::system(format!("cannot {ACTION}: IOReport refused every subscription")));
        }
        Ok(Self { functions, subscriptions })
    }

    /// What the engine's channels have counted since the start or the last reading.
    pub fn read(&mut self) -> Result<Vec<Channel>> {
        let functions = &self.functions;
        pool::call(ACTION, || {
            Ok(self.subscriptions.iter_mut().filter_map(|one| functions.advance(one)).flatten().collect())
        })
    }
}

impl Functions {
    fn subscription(&self, group: &'static str) -> Option<Subscription> {
        // SAFETY: the arguments have the types of the prototypes, and we own each result.
        unsafe {
            let listed = Retained::from_raw((self.channels)(&NSString::from_str(group), None, 0, 0, 0))?;
            let channels: Retained<AnyObject> = msg_send![&listed, mutableCopy];
            let mut granted = std::ptr::null_mut();
            let handle = Retained::from_raw((self.subscribe)(None, &channels, &mut granted, 0, None))?;
            // Who owns `granted` is not known, so it is left alone: a small leak is the safer mistake.
            let last = Retained::from_raw((self.sample)(&handle, &channels, None))?;
            Some(Subscription {
                group,
                handle: Kept::new(handle),
                channels: Kept::new(channels),
                last: Kept::new(last),
            })
        }
    }

    fn advance(&self, subscription: &mut Subscription) -> Option<Vec<Channel>> {
        // SAFETY: the arguments came from IOReport, and we own each result.
        let (now, delta) = unsafe {
            let now = Retained::from_raw((self.sample)(&subscription.handle, &subscription.channels, None))?;
            let delta = Retained::from_raw((self.delta)(&subscription.last, &now, None))?;
            (now, delta)
        };
        subscription.last = Kept::new(now);
        let items =
            delta.downcast_ref::<NSDictionary>()?.objectForKey(&NSString::from_str("IOReportChannels"))?;
        let items = items.downcast::<NSArray>().ok()?;
        Some(
            (0..items.len())
                .filter_map(|index| self.channel(subscription.group, &items.objectAtIndex(index)))
                .collect(),
        )
    }

    fn channel(&self, group: &str, item: &AnyObject) -> Option<Channel> {
        // SAFETY: the item is a channel of a sample, and each string is null or lives as long as it does.
        unsafe {
            let text = |string: *mut NSString| string.as_ref().map(|string| string.to_string());
            let name = text((self.name)(item))?;
            if group != "ANE" && !name.split(['_', '-', ' ']).any(|word| word.starts_with("ANE")) {
                return None;
            }
            if group == ENERGY {
                let per_joule = match text((self.unit)(item))?.trim() {
                    "mJ" => 1e3,
                    "uJ" => 1e6,
                    "nJ" => 1e9,
                    _ => return None,
                };
                let count = u64::try_from((self.value)(item, 0)).ok()?;
                return Some(Channel::Energy { name, joules: count as f64 / per_joule });
            }
            let state = |index| {
                Some((text((self.state_name)(item, index))?, (self.residency)(item, index).try_into().ok()?))
            };
            let states: Vec<_> = (0..(self.states)(item)).filter_map(state).collect();
            (!states.is_empty()).then(|| Channel::Residency { name: format!("{group}/{name}"), states })
        }
    }
}
