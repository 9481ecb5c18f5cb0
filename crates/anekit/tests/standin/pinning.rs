//! Programs that run in turn are all loaded, or none is used.

use std::path::PathBuf;

use anekit::engine::{Limits, Request, Usage};
use anekit::{Device, Embedder, GenerateOptions, LanguageModel, Options, Placement, Prompt};

use crate::process::{isolated, live};
use crate::samples::*;
use crate::{ROUTES, ane};

fn fixture(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

fn options(device: Device) -> Options {
    Options::new().device(device).placement(Placement::Engine).layers_per_program(1).threads(1)
}

fn llama(options: &Options) -> anekit::Result<LanguageModel> {
    LanguageModel::load(fixture("models/llama"), options)
}

fn allow_loaded(programs: usize) {
    Limits::current().unwrap().loaded(programs).apply().unwrap();
}

#[test]
fn other_programs_never_push_out_a_models() {
    for route in ROUTES {
        isolated(&[("ROUTE", &route.to_string())], || {
            let route = std::env::var("ROUTE").unwrap().parse().unwrap();
            let mut model = llama(&options(Device::Ane).runtime(route)).unwrap();
            allow_loaded(Usage::current().loaded + 1);
            let engine = ane(route);
            let _others = [1, 2, 3].map(|addend| engine.load(&adder(addend), &[]).unwrap());
            assert_eq!(Usage::current().evictions, 2);
            model.generate(&Prompt::raw("Hello there"), &GenerateOptions::new().max_tokens(4)).unwrap();
            assert_eq!(Usage::current().evictions, 2);
        });
    }
}

#[test]
fn a_plan_past_the_budget_is_refused_before_it_is_compiled() {
    isolated(&[("ANEKIT_MAX_LOADED", "2")], || {
        let error = llama(&options(Device::Ane)).err().unwrap().to_string();
        assert!(error.contains("only 2 may be loaded at once"), "{error}");
        assert_eq!(Usage::current().compiles, 1, "the self-check");
    });
}

#[test]
fn a_plan_that_the_engine_has_no_room_for_falls_back_with_a_note() {
    for macos in ["15", "27"] {
        isolated(&[("STANDIN_MACOS", macos), ("STANDIN_MOST_LOADED", "2")], || {
            let (sender, notes) = std::sync::mpsc::channel();
            let auto =
                options(Device::Auto).on_event(move |event| sender.send(format!("{event:?}")).unwrap());
            let model = llama(&auto).unwrap();
            assert_eq!((model.device(), live()[2], Usage::current().evictions), (Device::Cpu, 0, 0));
            assert!(notes.try_iter().any(|note| note.contains("using cpu") && note.contains("too many")));
            assert!(llama(&options(Device::Ane)).is_err());
        });
    }
}

#[test]
fn an_embedder_gives_up_its_other_shapes_before_the_engine() {
    isolated(&[], || {
        let mut embedder = Embedder::load(fixture("encoders/bert"), &options(Device::Ane)).unwrap();
        let short = embedder.embed_tokens(&[[5; 4]]).unwrap();
        let one_plan = Usage::current().loaded;
        allow_loaded(one_plan);
        embedder.embed_tokens(&[[5; 20]]).unwrap();
        assert_eq!(embedder.embed_tokens(&[[5; 4]]).unwrap(), short);
        assert_eq!(Usage::current().evictions, 0);
    });
}

#[test]
fn a_sequence_that_does_not_fit_is_refused() {
    isolated(&[("ANEKIT_MAX_LOADED", "2")], || {
        let engine = ane(ROUTES[0]);
        let [first, second, third] = [1, 2, 3].map(|addend| engine.load(&adder(addend), &[]).unwrap());
        let steps = [(&first, &[][..]), (&second, &[("y", "z")]), (&third, &[("y", "w")])];
        assert!(Request::sequence(&steps).err().unwrap().to_string().contains("ANEKIT_MAX_LOADED"));
        let mut request = Request::sequence(&steps[..2]).unwrap();
        let evictions = Usage::current().evictions;
        request.run().unwrap();
        assert_sum(&request, 1);
        assert_eq!(Usage::current().evictions, evictions);
    });
}
