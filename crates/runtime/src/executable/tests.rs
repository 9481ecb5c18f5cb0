//! Conversations and shapes on one executable, on the CPU and on the simulator.

use std::path::Path;
use std::sync::Arc;

use anekit_compiler::{LANES, passes};
use anekit_mil::Function;
use anekit_mil::module::{Bucket, Definition, Purpose, Rows};
use anekit_models::Decoder;

use super::*;
use crate::{Device, Placement, Settings};

struct ForRows(Function);

impl Definition for ForRows {
    fn fix(&self, shapes: &[Vec<usize>], _: &[Tensor]) -> Result<Fixing> {
        let function = passes::fix_shapes(&self.0, &[("tokens", &shapes[0]), ("positions", &shapes[0])])?;
        Ok(Fixing::Done(Fixed { function, deciding: Vec::new() }))
    }
}

pub fn language_module(context: usize) -> Result<Module> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/models/llama");
    let program = Decoder::load(&folder, Some(context))?.program;
    let definition = |name| Arc::new(ForRows(program.function(name).unwrap().clone()));
    let bucket = |name: &str, rows| Bucket { name: name.into(), shapes: vec![vec![1, rows]; 2] };
    let mut module = Module::new("main", definition("score"), Purpose::Language);
    module.entries[0].rows = Some(Rows {
        padding: vec![None, Some(-1)],
        buckets: vec![bucket("prefill", LANES), bucket("decode", 1)],
        separate_programs: false,
        last_row: definition("next"),
    });
    Ok(module)
}

fn executable(module: Module, device: Device) -> Executable {
    let settings = Settings {
        device,
        placement: Placement::Engine,
        threads: Some(1),
        no_cache: true,
        ..Settings::default()
    };
    Executable::new(module, None, Target::choose(&settings).unwrap())
}

/// The logits after `tokens`, which begin at position `start`.
fn feed(executable: &mut Executable, session: &mut Session, start: i32, tokens: &[i32]) -> Vec<f32> {
    let positions = (start..).take(tokens.len()).collect();
    let data = [tokens.to_vec(), positions].map(|numbers| Tensor::new([1, tokens.len()], numbers));
    let outcome = executable.call(session, 0, &data, Want::LastRow).unwrap();
    let on_engine = executable.plan().is_some_and(|plan| plan.entries[0].engine_mac_fraction == 1.0);
    assert_eq!(on_engine, executable.target().device() == Device::Sim);
    outcome.outputs[0].to_f32().into_owned()
}

/// The logits after `prompt` and one more token, from a model that has seen nothing else.
fn alone(module: Module, device: Device, prompt: &[i32], token: i32) -> Vec<f32> {
    let mut executable = executable(module, device);
    let mut session = Session::default();
    feed(&mut executable, &mut session, 0, prompt);
    feed(&mut executable, &mut session, prompt.len() as i32, &[token])
}

#[test]
fn conversations_that_take_turns_do_not_disturb_each_other() -> Result<()> {
    let module = language_module(32)?;
    let prompts = [[5, 9, 14], [40, 41, 7]];
    for device in [Device::Cpu, Device::Sim] {
        let mut shared = executable(module.clone(), device);
        let mut sessions = [Session::default(), Session::default()];
        for (session, prompt) in sessions.iter_mut().zip(&prompts) {
            feed(&mut shared, session, 0, prompt);
        }
        let answers = sessions.each_mut().map(|session| feed(&mut shared, session, 3, &[20]));
        assert_ne!(answers[0], answers[1]);
        assert_eq!(answers, prompts.map(|prompt| alone(module.clone(), device, &prompt, 20)), "{device}");
    }
    Ok(())
}

#[test]
fn a_copy_goes_its_own_way_from_the_same_point() -> Result<()> {
    let module = language_module(32)?;
    for device in [Device::Cpu, Device::Sim] {
        let mut shared = executable(module.clone(), device);
        let mut original = Session::default();
        feed(&mut shared, &mut original, 0, &[5, 9, 14]);
        let mut copy = original.clone();
        let expected = alone(module.clone(), device, &[5, 9, 14], 20);
        assert_eq!(feed(&mut shared, &mut copy, 3, &[20]), expected, "{device}");
        feed(&mut shared, &mut copy, 0, &[60, 61, 62]);
        assert_eq!(feed(&mut shared, &mut original, 3, &[20]), expected, "{device}");
    }
    Ok(())
}

#[test]
fn caches_outlast_the_variant_that_wrote_them() -> Result<()> {
    // Without rows, each length is a variant of its own, and only the last is kept.
    let mut module = language_module(32)?;
    let rows = module.entries[0].rows.take().unwrap();
    module.entries[0].definition = rows.last_row;
    for device in [Device::Cpu, Device::Sim] {
        let expected = alone(language_module(32)?, device, &[5, 9, 14], 20);
        let largest = expected.iter().fold(0f32, |largest, logit| largest.max(logit.abs()));
        let actual = alone(module.clone(), device, &[5, 9, 14], 20);
        let error = actual.iter().zip(&expected).fold(0f32, |error, (a, b)| error.max((a - b).abs()));
        assert!(error < 0.01 * largest, "{device}: {error} of {largest}");
    }
    Ok(())
}
