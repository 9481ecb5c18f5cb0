//! Failed calls: the whole `NSError` chain, and its likely cause in plain words.

use anekit_mil::{Error, Fault, Result};
use objc2::rc::Retained;
use objc2_foundation::{NSError, NSUnderlyingErrorKey};

use super::classes::ErrorSlot;
use super::pool;

const ENGINE: &str = "com.apple.appleneuralengine";
const NO_RESOURCES: isize = 54;
/// Ends a chain that leads back to itself.
const LONGEST_CHAIN: usize = 16;

struct Link {
    domain: String,
    code: isize,
    description: String,
}

/// Sends a message that answers `BOOL` and may leave an error. Only the `BOOL` says whether it worked.
pub fn attempt(action: &str, send: impl FnOnce(ErrorSlot) -> bool) -> Result<()> {
    pool::call(action, || {
        let mut error = std::ptr::null_mut();
        // SAFETY: the slot is still nil, or holds an error that lives as long as this pool.
        if send(&mut error) { Ok(()) } else { Err(unsafe { explain(action, error) }) }
    })
}

/// # Safety
///
/// `error` must be nil or alive, and an autorelease pool in place.
pub unsafe fn explain(action: &str, error: *mut NSError) -> Error {
    // SAFETY: the caller vouches for the pointer.
    let chain = chain(unsafe { Retained::retain(error) });
    Error::system(describe(action, &chain))
        .with_fault(chain.iter().rev().find_map(fault).filter(|_| !chain.iter().any(lacks_space)))
}

fn fault(link: &Link) -> Option<Fault> {
    let says = |words| link.description.contains(words);
    match (link.domain == ENGINE).then_some(link.code) {
        Some(NO_RESOURCES) => Some(Fault::Full),
        Some(10) => Some(Fault::BadBundle),
        Some(4 | 6) => Some(Fault::Rejected),
        // A program can also make the compiler crash.
        _ => ["InvalidMILProgram", "CompilationFailure", "ANECCompile", "ANECompilerService"]
            .into_iter()
            .any(says)
            .then_some(Fault::Rejected),
    }
}

fn chain(outermost: Option<Retained<NSError>>) -> Vec<Link> {
    // SAFETY: Foundation sets this constant before any of our code runs.
    let key = unsafe { NSUnderlyingErrorKey };
    std::iter::successors(outermost, |error| error.userInfo().objectForKey(key)?.downcast().ok())
        .take(LONGEST_CHAIN)
        .map(|error| Link {
            domain: error.domain().to_string(),
            code: error.code(),
            description: error.localizedDescription().to_string(),
        })
        .collect()
}

fn describe(action: &str, chain: &[Link]) -> String {
    if chain.is_empty() {
        return format!(
            "cannot {action}: Apple's runtime refused without giving an error, which it does when the \
             temporary folder is not writable or a request is invalid; check that folder and the free disk space"
        );
    }
    let links: Vec<_> = chain
        .iter()
        .map(|link| format!("{} ({} code {})", link.description, link.domain, link.code))
        .collect();
    let report = links.join(", caused by: ");
    // The innermost error is the most specific.
    match chain.iter().rev().find_map(likely_cause) {
        Some(cause) => format!("cannot {action}: {cause}. Apple's runtime said: {report}"),
        None => format!("cannot {action}: Apple's runtime failed for a reason we do not know: {report}"),
    }
}

fn lacks_space(link: &Link) -> bool {
    ["No space left", "Failed to allocate memory for file"]
        .iter()
        .any(|words| link.description.contains(words))
}

/// Codes come first, because the wording changes between versions of macOS.
fn likely_cause(link: &Link) -> Option<&'static str> {
    let says = |words| link.description.contains(words);
    let status = link.description.split_once("status=0x").and_then(|(_, rest)| {
        u32::from_str_radix(rest.split(|digit: char| !digit.is_ascii_hexdigit()).next()?, 16).ok()
    });
    Some(match (link.domain == ENGINE).then_some(link.code) {
        Some(1 | 2) => "this version of macOS keeps the call for programs with an entitlement from Apple",
        Some(3) => "the engine timed out; try again when the Mac is less busy",
        Some(5) => "the engine reported an overflow; check the range of the inputs",
        Some(7) => "this executable has no code signature; sign it with `codesign --sign -`",
        Some(9 | 16) => "the runtime could not read the staged program; check the temporary folder",
        Some(10) => {
            "macOS rejected the staged files, as it does for a weight file over 4 GiB or for files that \
             changed meanwhile; use fewer layers per program"
        }
        Some(13 | 14) => "a surface could not be mapped for the engine; free some memory",
        Some(22) => "the engine is out of reach, as it is in a virtual machine; run on the Mac itself",
        Some(23) => "the program is no longer loaded; load it again",
        Some(NO_RESOURCES) => {
            "too many or too large programs are loaded; close other models, here or in other applications"
        }
        _ if status == Some(0x1d) => {
            "the driver refused a surface's size; give all inputs one size and all outputs one size, of at \
             least 49,152 bytes"
        }
        _ if status == Some(0x2) => "the request's ports are not the program's, or no device is open",
        _ if says("InvalidMILProgram") => {
            "Apple's compiler does not accept the MIL text or its weight file; check the ops, the shapes and \
             the blob offsets"
        }
        _ if says("CompilationFailure") => {
            "Apple's compiler cannot fit the program to this chip; use fewer layers or ops per program"
        }
        _ if lacks_space(link) => {
            "the disk is full, or too many programs are compiling at once; free some space and try again"
        }
        _ if says("ANECompilerService") => "Apple's compiler crashed; wait 15 seconds and try again",
        Some(4 | 6) => "the driver refused the program; use fewer layers or ops per program",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(domain: &str, code: isize, description: &str) -> Link {
        Link { domain: domain.into(), code, description: description.into() }
    }

    #[test]
    fn the_innermost_known_cause_wins() {
        let chain =
            [link(ENGINE, 4, "outer"), link("compiler", 1, "CompilationFailure"), link("posix", 9, "?")];
        let message = describe("compile", &chain);
        assert!(message.starts_with("cannot compile: Apple's compiler cannot fit"), "{message}");
        assert!(message.ends_with("CompilationFailure (compiler code 1), caused by: ? (posix code 9)"));
    }

    #[test]
    fn codes_and_statuses_are_matched_exactly() {
        assert_eq!(likely_cause(&link("NSPOSIXErrorDomain", 22, "Invalid argument")), None);
        assert_eq!(likely_cause(&link(ENGINE, 8, "status=0x21 : inference error")), None);
        assert!(likely_cause(&link(ENGINE, 8, "status=0x2 : inference error")).unwrap().contains("ports"));
    }
}
