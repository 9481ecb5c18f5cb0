//! Each way in which Apple's runtime can fail ends in a clear error, with nothing leaked or left staged.

use crate::common::*;
use anekit_mil::device::{Engine, Source};
use anekit_mil::{ErrorKind, Result};

fn with_fault(fault: &str, body: impl Fn()) {
    on_both_routes(&[("STANDIN_FAULT", fault)], body);
}

#[track_caller]
fn assert_system<T>(result: Result<T>, expected: &[&str]) {
    assert_eq!(assert_fails(result, expected).kind(), ErrorKind::System);
}

fn load(source: &Source) -> Result<()> {
    open().unwrap().load(source).map(drop)
}

#[test]
fn no_framework() {
    isolated(&[("STANDIN", "/missing/framework")], || {
        assert_system(open(), &["cannot load /missing/framework", "No such file"]);
    });
}

#[test]
fn no_engine() {
    with_fault("no-engine", || assert_system(open(), &["virtual machine"]));
}

#[test]
fn intel() {
    with_fault("intel", || assert_system(open(), &["this is an Intel Mac"]));
}

#[test]
fn rosetta() {
    with_fault("rosetta", || assert_system(open(), &["under Rosetta"]));
}

#[test]
fn old_macos() {
    with_fault("old-macos", || assert_system(open(), &["macOS 15 or later", "macOS 14.7.1"]));
}

#[test]
fn missing_selector() {
    isolated(&[("STANDIN_FAULT", "missing-selector")], || {
        assert_system(open(), &["(-[_ANEInMemoryModel compiledModelExists]: method not found)"]);
    });
}

#[test]
fn changed_type() {
    isolated(&[("STANDIN_FAULT", "changed-type")], || {
        assert_system(open(), &["compiledModelExists", "type code 'q'"])
    });
}

#[test]
fn rejected_program() {
    with_fault("reject-compile", || {
        let chain = "FAILED (com.apple.appleneuralengine.compiler code 1), caused by: InvalidMILProgram";
        assert_system(load(&sample()), &["cannot compile", "does not accept the MIL text", chain]);
    });
}

#[test]
fn text_that_is_not_mil() {
    isolated(&[], || {
        assert_system(load(&Source { text: "nonsense".into(), ..sample() }), &["InvalidMILProgram"])
    });
}

#[test]
fn a_stale_cache_is_cured_by_compiling() {
    with_fault("stale-cache", || Bound::new().assert_right(0));
}

/// The second load finds the program cached, and the stand-in would complain of another compile.
#[test]
fn no_resources() {
    with_fault("no-resources", || {
        (0..2).for_each(|_| assert_system(load(&sample()), &["too many", "code 54"]))
    });
}

#[test]
fn overlapping_rows() {
    with_fault("overlapping-rows", || assert_system(load(&doubler(2)), &["in port x", "overlap"]));
}

#[test]
fn unusable_temporary_folder() {
    on_both_routes(&[("TMPDIR", "/missing/folder")], || {
        assert_system(load(&sample()), &["/missing/folder", "writable temporary folder"]);
    });
}

#[test]
fn failed_evaluation() {
    with_fault("evaluate-fails", || {
        assert_system(Bound::new().wrong_outputs(0), &["refused a surface's size", "status=0x1d", "code 8"]);
    });
}

#[test]
fn failure_without_an_error() {
    with_fault("silent-failure", || {
        assert_system(Bound::new().wrong_outputs(0), &["without giving an error"])
    });
}

#[test]
fn exception() {
    with_fault("exception", || {
        let mut bound = Bound::new();
        // The second round shows that the first gave its surfaces back.
        for seed in 0..2 {
            assert_system(bound.wrong_outputs(seed), &["raised an exception (the fault exception is set)"]);
        }
    });
}

#[test]
fn wrong_result() {
    with_fault("wrong-result", || assert_eq!(Bound::new().wrong_outputs(0).unwrap().len(), 3));
}
