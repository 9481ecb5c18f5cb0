//! Failed calls: the whole `NSError` chain, and its likely cause in plain words.
//!
//! There are two dialects. macOS 27 has codes of its own for a full engine. Earlier versions give code 6 for
//! every failed load, with the driver's status in the text.

use anekit_mil::{Error, Fault, Result};
use objc2::rc::Retained;
use objc2_foundation::{NSError, NSString, NSUnderlyingErrorKey};

use super::classes::ErrorSlot;
use super::pool;

// What a failed call was for, as in "cannot {action}".
pub const DESCRIBE: &str = "hand the program to the Neural Engine";
pub const COMPILE: &str = "compile the program for the Neural Engine";
pub const LOAD: &str = "load the program onto the Neural Engine";
pub const RUN: &str = "run the program on the Neural Engine";

const ENGINE: &str = "com.apple.appleneuralengine";
const CREATION_FAILED: isize = 4;
const LOAD_FAILED: isize = 6;
const INVALID_BUNDLE: isize = 10;
const NO_MEMORY: isize = 53;
const NO_RESOURCES: isize = 54;

/// The driver's statuses in a failed load.
const ADDRESSES_EXHAUSTED: u32 = 2;
const ENGINE_FULL: u32 = 5;

/// The codes of an XPC connection that was interrupted or became invalid.
const CONNECTION_LOST: [isize; 2] = [4097, 4099];

/// Ends a chain that leads back to itself.
const LONGEST_CHAIN: usize = 16;

struct Link {
    domain: String,
    code: isize,
    description: String,
}

impl Link {
    fn read(error: &NSError) -> Self {
        let mut description = error.localizedDescription().to_string();
        // For a lost connection, only this names the service that died.
        let detail = error.userInfo().objectForKey(&NSString::from_str("NSDebugDescription"));
        if let Some(detail) = detail.and_then(|detail| detail.downcast::<NSString>().ok()) {
            description = format!("{description} {detail}");
        }
        Self { domain: error.domain().to_string(), code: error.code(), description }
    }

    fn engine_code(&self) -> Option<isize> {
        (self.domain == ENGINE).then_some(self.code)
    }

    fn says(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.description.contains(phrase))
    }

    fn hex_after(&self, prefix: &str) -> Option<u32> {
        let (_, rest) = self.description.split_once(prefix)?;
        let digits = rest.split(|digit: char| !digit.is_ascii_hexdigit()).next()?;
        u32::from_str_radix(digits, 16).ok()
    }

    /// In `(0x50004)`, the upper 16 bits are the status and the lower are the stage.
    fn load_status(&self) -> Option<u32> {
        self.hex_after("(0x").map(|word| word >> 16)
    }

    fn is_full(&self) -> bool {
        match (self.engine_code(), self.load_status()) {
            (Some(NO_MEMORY | NO_RESOURCES), _) => true,
            (Some(CREATION_FAILED | LOAD_FAILED), Some(ADDRESSES_EXHAUSTED | ENGINE_FULL)) => true,
            // The wording may change, and this is the usual cause.
            (Some(LOAD_FAILED), None) => true,
            _ => false,
        }
    }

    fn is_crash(&self) -> bool {
        self.domain == "NSCocoaErrorDomain" && CONNECTION_LOST.contains(&self.code)
    }

    fn lacks_space(&self) -> bool {
        self.says(&["No space left", "Failed to allocate memory for file"])
    }

    fn is_rejection(&self) -> bool {
        let is_the_compilers = self.domain == "com.apple.appleneuralengine.compiler" && self.code == 1;
        is_the_compilers || self.says(&["InvalidMILProgram", "CompilationFailure", "ANECCompile"])
    }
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
    Error::system(describe(action, &chain)).with_fault(fault(action, &chain))
}

/// Trouble of the Mac's own comes first, as it can be wrapped in an error that seems to blame the program.
fn fault(action: &str, chain: &[Link]) -> Option<Fault> {
    let has_code = |code| chain.iter().any(|link| link.engine_code() == Some(code));
    if chain.iter().any(Link::lacks_space) {
        None
    } else if chain.iter().any(Link::is_full) {
        Some(Fault::Full)
    } else if chain.iter().any(Link::is_crash) {
        Some(Fault::Crashed)
    } else if has_code(INVALID_BUNDLE) {
        Some(Fault::BadBundle)
    } else if action == COMPILE && chain.iter().any(Link::is_rejection) {
        Some(Fault::Rejected)
    } else if action == LOAD && (has_code(CREATION_FAILED) || has_code(LOAD_FAILED)) {
        Some(Fault::Unloadable)
    } else {
        None
    }
}

fn chain(outermost: Option<Retained<NSError>>) -> Vec<Link> {
    // SAFETY: Foundation sets this constant before any of our code runs.
    let key = unsafe { NSUnderlyingErrorKey };
    std::iter::successors(outermost, |error| error.userInfo().objectForKey(key)?.downcast().ok())
        .take(LONGEST_CHAIN)
        .map(|error| Link::read(&error))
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

/// The error for a call that gave nil and no reason.
pub fn missing(what: &str) -> Error {
    Error::system(format!(
        "cannot {DESCRIBE}: Apple's runtime gave no {what}; this version of macOS may have changed its private interface"
    ))
}

/// Codes come first, because the wording changes between versions of macOS.
fn likely_cause(link: &Link) -> Option<&'static str> {
    let status = link.hex_after("status=0x");
    Some(match link.engine_code() {
        Some(1 | 2) => "this version of macOS keeps the call for programs with an entitlement from Apple",
        Some(3) => "the engine timed out; try again when the Mac is less busy",
        Some(5) => "the engine reported an overflow; check the range of the inputs",
        Some(7) => "this executable has no code signature; sign it with `codesign -s -`",
        Some(9 | 16) => "the runtime could not read the staged program; check the temporary folder",
        Some(INVALID_BUNDLE) => {
            "macOS rejected the staged files, as it does for a weight file over 4 GiB or for files that \
             changed meanwhile; use fewer layers per program"
        }
        Some(13 | 14) => "a surface could not be mapped for the engine; free some memory",
        Some(22) => "the engine is out of reach, as it is in a virtual machine; run on the Mac itself",
        Some(23) => "the program is no longer loaded; load it again",
        Some(NO_MEMORY) => "the engine has no memory left; close other models, here or in other applications",
        _ if link.is_full() => {
            "too many or too large programs are loaded; close other models, here or in other applications"
        }
        _ if status == Some(0x1d) => {
            "the driver refused a surface's size; give all inputs one size and all outputs one size, of at \
             least 49,152 bytes"
        }
        _ if status == Some(0x2) => "the request's ports are not the program's, or no device is open",
        _ if link.says(&["InvalidMILProgram"]) => {
            "Apple's compiler does not accept the MIL text or its weight file; check the ops, the shapes and \
             the blob offsets"
        }
        _ if link.says(&["CompilationFailure"]) => {
            "Apple's compiler cannot fit the program to this chip; use fewer layers or ops per program"
        }
        _ if link.lacks_space() => {
            "the disk is full, or too many programs are compiling at once; free some space and try again"
        }
        _ if link.is_crash() => "Apple's compiler crashed; wait 15 seconds and try again",
        Some(CREATION_FAILED | LOAD_FAILED) => {
            "the driver refused the program; use fewer layers or ops per program"
        }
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
    fn only_a_compile_that_the_program_failed_is_a_rejection() {
        let failed = || link("com.apple.appleneuralengine.compiler", 1, "ANECCompile() FAILED");
        assert_eq!(fault(COMPILE, &[failed()]), Some(Fault::Rejected));
        assert_eq!(fault(LOAD, &[failed()]), None);
        for (cause, expected) in [
            (link("NSCocoaErrorDomain", 4099, ""), Some(Fault::Crashed)),
            (link("NSPOSIXErrorDomain", 28, "No space left on device"), None),
            (link(ENGINE, 53, ""), Some(Fault::Full)),
        ] {
            assert_eq!(fault(COMPILE, &[failed(), cause]), expected);
        }
        assert_eq!(fault(LOAD, &[link(ENGINE, 6, "reworded")]), Some(Fault::Full));
    }

    #[test]
    fn codes_and_statuses_are_matched_exactly() {
        assert_eq!(likely_cause(&link("NSPOSIXErrorDomain", 22, "Invalid argument")), None);
        assert_eq!(likely_cause(&link(ENGINE, 8, "status=0x21 : inference error")), None);
        assert!(likely_cause(&link(ENGINE, 8, "status=0x2 : inference error")).unwrap().contains("ports"));
    }
}
