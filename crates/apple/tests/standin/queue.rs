//! Completion handlers and shared events, which only the client route has.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use anekit_mil::Result;
use anekit_mil::device::{Engine, Listener, Surface};
use objc2::msg_send;
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::{AnyClass, AnyObject, NSObject};

use crate::common::*;

struct Relay(Mutex<mpsc::Sender<(u64, Result<()>)>>);

impl Listener for Relay {
    fn finished(&self, ticket: u64, outcome: Result<()>) {
        self.0.lock().unwrap().send((ticket, outcome)).unwrap();
    }
}

fn submit(bound: &mut Bound) -> mpsc::Receiver<(u64, Result<()>)> {
    let (sender, receiver) = mpsc::channel();
    assert!(bound.engine.submit(&mut bound.request, Arc::new(Relay(sender.into())), 7).unwrap());
    receiver
}

#[test]
fn surfaces_in_flight_are_out_of_reach() {
    isolated(&[CLIENT], || {
        let mut bound = Bound::new();
        hold(true);
        let outcome = submit(&mut bound);
        assert_fails(bound.inputs[0].write(|_| ()), &["being read by the engine"]);
        assert_fails(bound.outputs[0].read(|_| ()), &["being written by the engine"]);
        assert_fails(bound.engine.evaluate(&mut bound.request), &["being written by the engine"]);
        hold(false);
        assert!(matches!(outcome.recv().unwrap(), (7, Ok(()))));
        bound.assert_right(0);
    });
}

/// Runs a request between the values 1 and 2 of an event, and says whether it succeeded.
fn run_between_events() -> bool {
    autoreleasepool(|_| {
        let mut bound = Bound::new();
        // SAFETY: the stand-in's event has these methods, and stands for a shared event.
        unsafe {
            assert_fails(bound.request.order_by(&NSObject::new(), 1, 2), &["no port"]);
            let event: Retained<AnyObject> = msg_send![AnyClass::get(c"StandinEvent").unwrap(), new];
            bound.request.order_by(&event, 1, 2).unwrap();
            let outcome = submit(&mut bound);
            assert!(outcome.recv_timeout(Duration::from_millis(50)).is_err(), "it did not wait");
            let (): () = msg_send![&event, setSignaledValue: 1u64];
            let succeeded = outcome.recv().unwrap().1.is_ok();
            let value: u64 = msg_send![&event, signaledValue];
            assert_eq!(value, 2);
            succeeded
        }
    })
}

#[test]
fn a_request_waits_for_an_event_and_signals_it() {
    isolated(&[CLIENT], || assert!(run_between_events()));
}

#[test]
fn a_failed_request_signals_too() {
    isolated(&[CLIENT, ("STANDIN_FAULT", "evaluate-fails")], || assert!(!run_between_events()));
}
