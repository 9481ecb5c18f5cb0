//! Programs and requests on the simulator.

use anekit::Tensor;
use anekit::engine::{Engine, Request};

use crate::samples::*;
use crate::{cpu, message, sim};

fn engine() -> Engine {
    Engine::open(&sim("m4")).unwrap()
}

#[test]
fn functions_share_one_weight_file() {
    let program = engine().load(TWO_FUNCTIONS, &weights()).unwrap();
    let (main, other) = (results(&program), results(&program.function("other").unwrap()));
    let expect = |count: usize, element: &dyn Fn(usize, f32) -> f32| {
        (0..count).map(|at| element(at, (at % 10) as f32)).collect::<Vec<_>>()
    };
    assert_eq!(main["scaled"], expect(66, &|at, x| x * [2.0, -3.0][at / 33]));
    assert_eq!(main["square"], expect(300, &|_, x| x * x));
    assert_eq!(main["double"], expect(186, &|_, x| 2.0 * x));
    assert_eq!(other["y"], expect(62, &|at, x| x + [2.0, -3.0][at / 31]));
}

#[test]
fn more_requests_than_the_queue_holds_all_come_back() {
    let program = engine().load(&adder(1), &[]).unwrap();
    let pending: Vec<_> = (0..300).map(|x| filled(&program, x).submit()).collect();
    drop(program);
    pending
        .into_iter()
        .enumerate()
        .step_by(2)
        .for_each(|(x, pending)| assert_sum(&pending.wait().unwrap(), x + 1));
}

#[test]
fn threads_share_a_program() {
    share_between_threads(&engine().load(&adder(1), &[]).unwrap());
}

#[test]
fn rows_are_written_in_place_between_their_padding() {
    let mut request =
        engine().load(TWO_FUNCTIONS, &weights()).unwrap().function("other").unwrap().request().unwrap();
    let one = anekit_mil::f16::ONE.to_le_bytes();
    request
        .write("x", |bytes, port| port.rows().for_each(|row| bytes[row].as_chunks_mut().0.fill(one)))
        .unwrap();
    request.run().unwrap();
    assert_eq!(request.get("y").unwrap().to_f32(), [[3.0; 31], [-2.0; 31]].concat());
}

#[test]
fn mistakes_are_named() {
    let (adder, two) =
        (engine().load(&adder(1), &[]).unwrap(), engine().load(TWO_FUNCTIONS, &weights()).unwrap());
    let other = two.function("other").unwrap();
    for (message, expected) in [
        (message(Engine::open(&cpu())), "use ane or sim"),
        (message(engine().load(TWO_FUNCTIONS, &[])), "truncated"),
        (message(two.function("third")), "other, main"),
        (message(Request::sequence(&[])), "at least one"),
        (message(Request::sequence(&[(&adder, &[("z", "x")])])), "no port `z`"),
        (message(Request::sequence(&[(&adder, &[("y", "x")])])), "would overwrite"),
        (message(Request::sequence(&[(&adder, &[]), (&other, &[])])), "surface `x` holds"),
        (message(filled(&adder, 0).get("z")), "x, y"),
        (message(filled(&adder, 0).set("x", &Tensor::from_f32(&[1], vec![0.0]).unwrap())), "not [1]"),
    ] {
        assert!(message.contains(expected), "{message}");
    }
}
