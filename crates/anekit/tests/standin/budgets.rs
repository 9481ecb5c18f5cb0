//! A long-lived process.

use anekit::engine::{Limits, Usage};
use anekit::{DType, Device, ErrorKind, Graph, Model, Options, Runtime, Tensor};

use crate::process::{isolated, live};
use crate::samples::*;
use crate::{ROUTES, ane};

fn cycle(route: Runtime) {
    Limits::current().unwrap().compiles(2000).apply().unwrap();
    let engine = anekit::engine::Engine::open(
        &Options::new().device(Device::Ane).runtime(route).threads(1).cache(false),
    )
    .unwrap();
    for addend in 0..1000 {
        let mut request = filled(&engine.load(&adder(addend), &[]).unwrap(), 1);
        (0..10).for_each(|_| request.run().unwrap());
        assert_sum(&request, addend + 1);
    }
    assert_eq!((Usage::current().compiles, Usage::current().evictions, live()), (1001, 0, [0, 0, 0]));
}

#[test]
fn a_thousand_cycles_and_ten_thousand_runs_leave_nothing_in_memory() {
    isolated(&[], || cycle(Runtime::InMemory));
}

#[test]
fn a_thousand_cycles_and_ten_thousand_runs_leave_nothing_in_the_client() {
    isolated(&[], || cycle(Runtime::Client));
}

#[test]
fn idle_programs_make_room_and_come_back_without_a_compile() {
    isolated(&[], || {
        // The second budget is past what the stand-in takes, so there the engine itself says when it is full.
        for (route, (budget, most)) in ROUTES.into_iter().zip([(10, 10), (500, 119)]) {
            Limits::current().unwrap().compiles(2000).loaded(budget).apply().unwrap();
            let engine = ane(route);
            let mut requests: Vec<_> =
                (0..most + 5).map(|addend| filled(&engine.load(&adder(addend), &[]).unwrap(), 1)).collect();
            let compiles = Usage::current().compiles;
            for (addend, request) in requests.iter_mut().enumerate() {
                request.run().unwrap();
                assert_sum(request, addend + 1);
            }
            assert_eq!(
                (Usage::current().loaded, live()[2], Usage::current().compiles),
                (most, most as i64, compiles)
            );
        }
    });
}

fn scaler(factor: f32, options: Options) -> anekit::Result<Model> {
    let mut graph = Graph::new();
    let x = graph.input("x", DType::Fp32, &[1, 2])?;
    let y = graph.op("mul", [("x", x.into()), ("y", factor.into())])?;
    graph.output("y", y)?;
    Model::from_graph(&graph, &options.placement(anekit::Placement::Engine).threads(1))
}

#[test]
fn a_spent_budget_moves_new_work_to_the_cpu_or_fails() {
    isolated(&[("ANEKIT_MAX_COMPILES", "2")], || {
        let (sender, notes) = std::sync::mpsc::channel();
        let auto = Options::new().on_event(move |event| sender.send(format!("{event:?}")).unwrap());
        let devices = [2.0, 3.0, 2.0].map(|factor| scaler(factor, auto.clone()).unwrap().device());
        assert_eq!(devices, [Device::Ane, Device::Cpu, Device::Ane]);
        assert!(
            notes.try_iter().any(|note| note.contains("using cpu") && note.contains("budget of 2 compiles"))
        );
        assert_eq!(scaler(3.0, Options::new().device(Device::Ane)).err().unwrap().kind(), ErrorKind::System);
    });
}

#[test]
fn ten_thousand_runs_of_a_model_hold_no_more_than_one() {
    isolated(&[], || {
        let mut model = scaler(2.0, Options::new().device(Device::Ane)).unwrap();
        let (inputs, before) = ([("x", Tensor::from_f32(&[1, 2], vec![1.0, 2.0]).unwrap())], live());
        (0..10_000).for_each(|_| assert_eq!(model.run(&inputs).unwrap()["y"].to_f32(), [2.0, 4.0]));
        assert_eq!(live(), before);
    });
}
