//! No call into Apple's runtime keeps its caller for ever, and one that returns late leaves nothing behind.

use std::time::Duration;

use anekit_apple::Limits;
use anekit_mil::device::{Engine, Surface};

use crate::common::*;

const SHORT: Duration = Duration::from_millis(300);

fn release_and_expect_nothing_left() {
    symbol::<extern "C" fn()>(c"standin_release")();
    eventually(|| live() == [0, 0, 0] && staged(&std::env::temp_dir()).is_empty());
}

#[test]
fn a_compile_or_a_load_that_hangs_is_given_up() {
    for fault in ["hung-compile", "hung-load"] {
        on_both_routes(&[("STANDIN_FAULT", fault)], || {
            let usual = Limits::current().unwrap();
            Limits { compile_timeout: SHORT, ..usual }.set().unwrap();
            let engine = open().unwrap();
            let error = assert_fails(engine.load(&sample()), &["did not answer within", "COMPILE_TIMEOUT"]);
            assert_eq!(error.fault(), None);
            assert_fails(engine.load(&doubler(1)), &["did not answer an earlier call"]);
            usual.set().unwrap();
            symbol::<extern "C" fn()>(c"standin_release")();
            eventually(|| engine.load(&doubler(1)).is_ok());
            release_and_expect_nothing_left();
        });
    }
}

#[test]
fn a_blocking_run_that_hangs_is_given_up_and_keeps_what_the_engine_may_use() {
    on_both_routes(&[("STANDIN_FAULT", "hung-evaluate")], || {
        Limits { timeout: SHORT, ..Limits::current().unwrap() }.set().unwrap();
        let mut bound = Bound::new();
        assert_fails(bound.wrong_outputs(0), &["did not answer within", "ANEKIT_TIMEOUT"]);
        assert_fails(bound.outputs[0].read(|_| ()), &["being written by the engine"]);
        assert_fails(bound.engine.evaluate(&mut bound.request), &["did not answer an earlier call"]);
        drop(bound);
        assert_eq!(live()[1..], [6, 1]);
        release_and_expect_nothing_left();
    });
}

#[test]
fn an_unload_that_hangs_is_left_behind() {
    on_both_routes(&[("STANDIN_FAULT", "hung-unload")], || {
        Limits { timeout: SHORT, ..Limits::current().unwrap() }.set().unwrap();
        let engine = open().unwrap();
        drop([1, 2].map(|channels| engine.load(&doubler(channels)).unwrap()));
        assert_eq!(live()[2], 2);
        release_and_expect_nothing_left();
    });
}

#[test]
fn time_that_the_process_spends_stopped_does_not_count() {
    isolated(&[("STANDIN_FAULT", "hung-evaluate"), ("ANEKIT_TIMEOUT", "3")], || {
        let mut bound = Bound::new();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let script = "sleep 0.3; kill -STOP $PPID; sleep 3; kill -CONT $PPID; sleep 0.1";
                assert!(std::process::Command::new("sh").args(["-c", script]).status().unwrap().success());
                symbol::<extern "C" fn()>(c"standin_release")();
            });
            bound.assert_right(0);
        });
    });
}
