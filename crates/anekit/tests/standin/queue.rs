//! Requests in flight.

use std::task::{Context, Waker};
use std::time::Duration;

use anekit::Runtime;
use anekit::engine::Limits;

use crate::process::{eventually, hold, isolated, live, symbol};
use crate::samples::*;
use crate::{ROUTES, ane};

#[test]
fn the_queue_holds_127_which_end_out_of_order_and_the_next_waits() {
    isolated(&[], || {
        let program = ane(Runtime::Client).load(&adder(1), &[]).unwrap();
        assert_eq!(program.queue_depth(), 127);
        hold(true);
        let order = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
        let mut flying: Vec<_> = (0..127).map(|index| filled(&program, index).submit()).collect();
        for (index, pending) in flying.iter_mut().enumerate() {
            let order = order.clone();
            let waker = waker(move || order.lock().unwrap().push(index));
            assert!(std::pin::Pin::new(pending).poll(&mut Context::from_waker(&waker)).is_pending());
        }
        let mut queued = Box::pin(filled(&program, 127).run_async());
        assert!(queued.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        std::thread::scope(|scope| {
            let blocked = scope.spawn(|| filled(&program, 128).submit().wait().unwrap());
            std::thread::sleep(Duration::from_millis(100));
            assert!(!blocked.is_finished());
            assert_eq!(symbol::<extern "C" fn() -> usize>(c"standin_waiting")(), 127);
            hold(false);
            assert_sum(&blocked.join().unwrap(), 129);
        });
        assert_sum(&block_on(queued).unwrap(), 128);
        eventually(|| order.lock().unwrap().len() == 127);
        assert!(!order.lock().unwrap().is_sorted());
        flying
            .into_iter()
            .enumerate()
            .for_each(|(index, pending)| assert_sum(&pending.wait().unwrap(), index + 1));
    });
}

#[test]
fn dropping_a_future_and_its_program_early_frees_them_later() {
    isolated(&[], || {
        let program = ane(Runtime::Client).load(&adder(1), &[]).unwrap();
        hold(true);
        drop([0, 1].map(|index| filled(&program, index).submit()));
        drop(program);
        assert_eq!(live()[1..], [4, 1]);
        hold(false);
        eventually(|| live() == [0, 0, 0]);
    });
}

#[test]
fn eight_threads_share_one_program() {
    ROUTES.into_iter().for_each(|route| share_between_threads(&ane(route).load(&adder(1), &[]).unwrap()));
}

#[test]
fn a_handler_that_never_fires_is_an_error_and_frees_nothing() {
    isolated(&[("STANDIN_FAULT", "lost-handler")], || {
        let limits = Limits::current().unwrap().timeout(Duration::from_millis(200));
        limits.compile_timeout(Duration::from_secs(60)).apply().unwrap();
        let program = ane(Runtime::Client).load(&adder(1), &[]).unwrap();
        let failures = [filled(&program, 0).submit().wait(), block_on(filled(&program, 1).run_async())];
        failures
            .into_iter()
            .for_each(|failure| assert!(failure.err().unwrap().to_string().contains("did not answer")));
        drop(program);
        assert_eq!(live()[1..], [4, 1]);
        // The client's folder stays with the program, for the next start to sweep.
        std::fs::remove_dir_all(std::env::temp_dir()).unwrap();
    });
}

#[test]
fn submitted_requests_that_hang_in_a_blocking_call_are_errors() {
    // The self-check and the first run are spared.
    let variables = [("STANDIN_FAULT", "hung-evaluate"), ("STANDIN_SPARE", "2"), ("ANEKIT_TIMEOUT", "2")];
    isolated(&variables, || {
        let program = ane(Runtime::InMemory).load(&adder(1), &[]).unwrap();
        for pending in [0, 1, 2, 3].map(|x| filled(&program, x).submit()) {
            assert!(pending.wait().err().unwrap().to_string().contains("did not answer"));
        }
        drop(program);
        symbol::<extern "C" fn()>(c"standin_release")();
        eventually(|| live() == [0, 0, 0] && crate::process::staged(&std::env::temp_dir()).is_empty());
    });
}
