//! The binding against a healthy stand-in: numbers, sharing and clean-up.
use crate::common::*;
use anekit_mil::ErrorKind;
use anekit_mil::device::{Engine, Port, Surface};

#[test]
fn unsorted_ports_of_odd_widths_give_the_right_numbers() {
    let mut bound = Bound::new();
    let widths = |ports: &[Port]| {
        let mut widths: Vec<_> =
            ports.iter().map(|port| format!("{} {}", port.name, port.layout.width())).collect();
        widths.sort();
        widths
    };
    assert_eq!(widths(&bound.ports.inputs), ["added 31", "mixed 33", "tall 1"]);
    assert_eq!(widths(&bound.ports.outputs), ["double 31", "product 33", "square 1"]);
    (0..3).for_each(|seed| bound.assert_right(seed));
}

#[test]
fn follows_strides_other_than_the_usual_ones() {
    on_both_routes(&[("STANDIN_ROW_ALIGNMENT", "160")], || {
        let mut bound = Bound::new();
        assert!(bound.ports.outputs.iter().all(|port| port.layout.strides[3] == 160));
        bound.assert_right(0);
    });
}

#[test]
fn each_port_may_have_a_surface_of_its_own_size() {
    isolated(&[("STANDIN_PORTS", "lenient")], || {
        Bound::with_sizes(|port| port.layout.bytes()).assert_right(0)
    });
}

#[test]
fn one_programs_output_is_the_next_ones_input() {
    let engine = open().unwrap();
    let (program, _) = engine.load(&doubler(1)).unwrap();
    let surfaces = [(); 3].map(|()| engine.surface(SURFACE_BYTES).unwrap());
    surfaces[0]
        .write(|bytes| bytes[..2].copy_from_slice(&anekit_mil::f16::from_f32(3.0).to_le_bytes()))
        .unwrap();
    for pair in surfaces.windows(2) {
        engine.evaluate(&mut engine.bind(&program, &pair[..1], &pair[1..]).unwrap()).unwrap();
    }
    assert_eq!(
        surfaces[2].read(|bytes| anekit_mil::f16::from_le_bytes([bytes[0], bytes[1]])).unwrap().to_f32(),
        12.0
    );
}

#[test]
fn surfaces_are_whole_pages_of_zeros_that_clones_share() {
    let engine = open().unwrap();
    for (asked, given) in [(0, 16384), (16384, 16384), (16385, 32768)] {
        let surface = engine.surface(asked).unwrap();
        assert_eq!(surface.read(<[u8]>::to_vec).unwrap(), vec![0; given]);
        surface.clone().write(|bytes| bytes[given - 1] = 7).unwrap();
        assert_eq!(surface.read(|bytes| bytes[given - 1]).unwrap(), 7);
    }
    for impossible in [1 << 60, usize::MAX] {
        assert_fails(engine.surface(impossible), &["cannot allocate a surface"]);
    }
}

#[test]
fn bind_refuses_surfaces_that_cannot_work() {
    let engine = open().unwrap();
    let (program, _) = engine.load(&doubler(257)).unwrap();
    let [small, large] = [1, SURFACE_BYTES].map(|bytes| [engine.surface(bytes).unwrap()]);
    let error = assert_fails(engine.bind(&program, &small, &large), &["input x", "16448", "16384"]);
    assert_eq!(error.kind(), ErrorKind::Input);
    assert_fails(engine.bind(&program, &large, &small), &["output y", "16448"]);
    assert_fails(engine.bind(&program, &large, &[]), &["1 output ports, but 0 surfaces"]);
    assert_fails(
        engine.bind(&program, &large, &large.clone()),
        &["output y is bound to the same surface as x"],
    );

    let (program, _) = engine.load(&sample()).unwrap();
    let [a, b, c, d] = [(); 4].map(|()| engine.surface(SURFACE_BYTES).unwrap());
    let inputs = [a.clone(), a.clone(), a];
    assert_fails(engine.bind(&program, &inputs, &[b.clone(), c.clone(), b.clone()]), &["the same surface"]);
    engine.evaluate(&mut engine.bind(&program, &inputs, &[b, c, d]).unwrap()).unwrap();
}

#[test]
fn clashing_uses_of_a_surface_are_errors() {
    let mut bound = Bound::new();
    let input = bound.inputs[2].clone();
    let output = bound.outputs[2].clone();
    let mut evaluate = || bound.engine.evaluate(&mut bound.request);
    assert_fails(
        input.read(|_| evaluate()).unwrap(),
        &["read by the engine while it is being read by the host"],
    );
    assert_fails(output.write(|_| evaluate()).unwrap(), &["written by the engine"]);
    assert_fails(input.write(|_| input.read(|_| ())).unwrap(), &["being written by the host"]);
    assert_fails(input.read(|_| input.write(|_| ())).unwrap(), &["being read by the host"]);
    input.read(|_| input.read(|_| ())).unwrap().unwrap();
    bound.assert_right(0);
}

#[test]
fn a_panic_during_access_unlocks_the_surface() {
    let mut bound = Bound::new();
    let surface = bound.inputs[0].clone();
    assert!(std::thread::spawn(move || surface.write(|_| panic!("on purpose"))).join().is_err());
    bound.assert_right(0);
}

#[test]
fn a_program_stays_loaded_until_its_last_request_goes() {
    isolated(&[], || {
        for seed in 0..20 {
            // The program itself is dropped as soon as it is bound.
            let mut bound = Bound::new();
            assert_eq!(staged(&std::env::temp_dir()).len(), 0);
            bound.assert_right(seed);
            let Bound { request, inputs, outputs, .. } = bound;
            drop((inputs, outputs));
            assert_eq!(live()[1..], [6, 1]);
            drop(request);
            assert_eq!(live(), [0, 0, 0]);
        }
    });
}

#[test]
fn threads_share_one_program() {
    let Bound { engine, ports, .. } = Bound::new();
    let (program, _) = engine.load(&sample()).unwrap();
    let run = |seed: usize| {
        let surfaces = || Vec::from([(); 3].map(|()| engine.surface(SURFACE_BYTES).unwrap()));
        let inputs = surfaces();
        let outputs = surfaces();
        let request = engine.bind(&program, &inputs, &outputs).unwrap();
        let mut bound = Bound { engine: engine.clone(), ports: ports.clone(), inputs, outputs, request };
        (0..10).for_each(|round| bound.assert_right(seed + round));
    };
    std::thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || run(seed)))));
}

fn load_from_threads(count: usize) {
    let spawn = |seed| std::thread::spawn(move || (0..10).for_each(|_| Bound::new().assert_right(seed)));
    let threads: Vec<_> = (0..count).map(spawn).collect();
    threads.into_iter().for_each(|thread| thread.join().unwrap());
}

/// The stand-in complains if a cached program is compiled again.
#[test]
fn threads_that_load_one_program_compile_it_once() {
    on_both_routes(&[], || load_from_threads(4));
}

/// With a stale cache every load stages and compiles, while the others load and unload.
#[test]
fn processes_take_turns_with_the_staging_folder() {
    assert_clean(in_children(3, &[("STANDIN_FAULT", "stale-cache")], || load_from_threads(2)));
}

#[test]
fn processes_share_the_clients_folder() {
    assert_clean(in_children(3, &[CLIENT], || load_from_threads(2)));
}

#[test]
fn reads_the_chips_name() {
    isolated(&[("STANDIN_CHIP", "m1")], || assert_eq!(anekit_apple::mac().chip.as_deref(), Some("Apple M1")));
}
