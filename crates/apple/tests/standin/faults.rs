//! Each way in which Apple's runtime can fail ends in a clear error, with nothing leaked or left staged.

use crate::common::*;
use anekit_mil::device::{Engine, Source};
use anekit_mil::{ErrorKind, Fault, Result};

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
fn depth_batches_and_the_question_of_a_virtual_machine_may_be_missing() {
    with_fault("bare-interface", || {
        assert_eq!(anekit_apple::device_info().is_virtual_machine, None);
        let engine = open().unwrap();
        let attributes = engine.attributes(&engine.load(&sample()).unwrap().0).unwrap();
        assert!(!attributes.contains("Depth") && !attributes.contains("Batch"), "{attributes}");
        Bound::new().assert_right(0);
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

/// The second load finds the program cached, and must not compile it again.
#[test]
fn a_full_engine_is_known_in_both_dialects() {
    for (macos, fault, said) in [
        ("15", "no-resources", "(0x50004) (com.apple.appleneuralengine code 6)"),
        ("26", "no-memory", "(0x20004) (com.apple.appleneuralengine code 6)"),
        ("27", "no-resources", "code 54"),
        ("27", "no-memory", "code 53"),
    ] {
        on_both_routes(&[("STANDIN_MACOS", macos), ("STANDIN_FAULT", fault), ("SAID", said)], || {
            let said = std::env::var("SAID").unwrap();
            for _ in 0..2 {
                let error = assert_fails(load(&sample()), &["close other models", &said]);
                assert_eq!(error.fault(), Some(Fault::Full));
            }
            assert_eq!(anekit_apple::usage().compiles, 1);
        });
    }
}

#[test]
fn a_load_that_fails_with_room_to_spare_is_no_rejection() {
    on_both_routes(&[("STANDIN_FAULT", "unloadable"), ("STANDIN_REJECT", "conv(")], || {
        let error = assert_fails(load(&sample()), &["the driver refused the program", "(0x10004)"]);
        assert_eq!(error.fault(), Some(Fault::Unloadable));
    });
}

#[test]
fn a_crashed_compiler_gets_a_second_try_and_is_no_rejection() {
    for macos in ["15", "27"] {
        let variables =
            [("STANDIN_MACOS", macos), ("STANDIN_FAULT", "compiler-crash"), ("STANDIN_TIMES", "3")];
        on_both_routes(&variables, || {
            let error = assert_fails(load(&sample()), &["compiler crashed", "ANECompilerService"]);
            assert_eq!(error.fault(), Some(Fault::Crashed));
            Bound::new().assert_right(0);
            assert_eq!(anekit_apple::usage().compiles, 4);
        });
    }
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
