//! The public engine interface, through the real binding, on the stand-in. `scripts/check-standin` runs it.
#![cfg(ane_standin)]

mod allocations;
mod budgets;
mod fallback;
mod lengths;
mod pinning;
#[path = "../../../apple/tests/standin/process.rs"]
mod process;
mod queue;
mod rejection;
#[path = "../api/samples.rs"]
mod samples;
mod several;
mod speech;
mod warm_start;

use anekit::engine::{Engine, Machine, PowerMeter};
use anekit::{Device, Options, Runtime};
use process::isolated;
use samples::*;

const ROUTES: [Runtime; 2] = [Runtime::InMemory, Runtime::Client];

fn ane(runtime: Runtime) -> Engine {
    Engine::open(&Options::new().device(Device::Ane).runtime(runtime).threads(1)).unwrap()
}

#[test]
fn both_routes_equal_sim_on_every_function_and_odd_width() {
    let on = |engine: Engine| {
        let program = engine.load(TWO_FUNCTIONS, &weights()).unwrap();
        ["main", "other"].map(|name| results(&program.function(name).unwrap()))
    };
    let expected = on(Engine::open(&Options::new().device(Device::Sim)).unwrap());
    ROUTES.into_iter().for_each(|route| assert_eq!(on(ane(route)), expected, "{route}"));
}

#[test]
fn a_reset_clears_the_caches_on_both_routes() {
    for route in ROUTES {
        let options = Options::new().device(Device::Ane).runtime(route).placement(anekit::Placement::Engine);
        assert_reset_clears_caches(&mut anekit::Model::from_mil(CACHED_ATTENTION, &options).unwrap());
    }
}

#[test]
fn a_steady_dispatch_allocates_nothing() {
    isolated(&[("STANDIN_INSTANT", "1")], || {
        for route in ROUTES {
            let engine = ane(route);
            let mut request = engine.load(&adder(1), &[]).unwrap().request().unwrap();
            let mut counts = [0; 2];
            for count in &mut counts {
                let before = allocations::count();
                for _ in 0..200 {
                    request.write("x", |bytes, _| bytes[0] = 1).unwrap();
                    request.run().unwrap();
                    request = request.submit().wait().unwrap();
                }
                *count = allocations::count() - before;
            }
            // In a debug build, objc2 makes one as it checks each message's types.
            assert_eq!(counts[1], 2 * 200, "{route}");
        }
    });
}

#[test]
fn telemetry_gives_what_the_mac_tells() {
    isolated(&[], || {
        let machine = Machine::current();
        assert_eq!(
            (machine.cores, machine.engines, machine.virtual_machine),
            (Some(16), Some(1), Some(false))
        );
        let timed = Engine::open(&Options::new().device(Device::Ane).hardware_time(true)).unwrap();
        let [mut timed, mut untimed] = [timed, ane(Runtime::Client)]
            .map(|engine| engine.load(&adder(1), &[]).unwrap().request().unwrap());
        let mut meter = PowerMeter::start().unwrap();
        timed.run().and_then(|()| untimed.run()).unwrap();
        assert_eq!((timed.hardware_time().unwrap().as_nanos(), untimed.hardware_time()), (12345, None));
        let reading = meter.read().unwrap();
        assert_eq!(reading.joules, Some(0.004));
        assert_eq!(reading.residency[0].states, [("OFF".into(), 0.25), ("ON".into(), 0.75)]);
        assert_eq!(meter.read().unwrap().watts(), None);
    });
}

#[test]
fn what_a_virtual_machine_lacks_is_not_zero() {
    isolated(&[("STANDIN_FAULT", "no-engine")], || {
        let machine = Machine::current();
        assert_eq!((machine.cores, machine.architecture, machine.virtual_machine), (None, None, Some(true)));
    });
}

#[test]
fn threads_default_to_the_performance_cores() {
    for cores in ["Performance 5,Efficiency 4", "Super 2,Performance 3,Efficiency 6"] {
        isolated(&[("STANDIN_CORES", cores)], || {
            let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
            let before = threads();
            let _engine = Engine::open(&Options::new().device(Device::Sim)).unwrap();
            assert_eq!(threads() - before, 4, "the caller is the fifth");
        });
    }
}
