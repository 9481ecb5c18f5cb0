//! The questions about Apple's runtime that no published source settles.

use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use anekit_apple::{Limits, Route, Settings};
use anekit_compiler::rules::MIN_SURFACE_BYTES;
use anekit_mil::device::{Engine, Listener, Surface};
use anekit_mil::{OpKind, Result, args, f16};
use anekit_runtime::any::{AnyEngine, AnyRequest};
use anekit_tasks::engine::PowerMeter;
use anekit_tasks::internal::ReadOptions;

use super::Status::{self, Failed, Noted, Passed};
use super::programs::{Sample, open};
use super::{forms, numerics, read_output, shared_surfaces, shared_weights, weight_scale};
use crate::Options;

pub type Finding = Result<(Status, String)>;
type Experiment = fn(&Options) -> Finding;

/// The ones that strain the runtime come last.
pub const ALL: &[(&str, Experiment)] = &[
    ("convolution-in-memory", |options| convolution(options, Route::InMemory)),
    ("convolution-client", |options| convolution(options, Route::Client)),
    ("several-blobs", several_blobs),
    ("port-order", port_order),
    ("special-values", numerics::special_values),
    ("sums", numerics::sums),
    ("tables", numerics::tables),
    ("weight-scale", weight_scale::run),
    ("read-output", read_output::run),
    ("handler-in-memory", |options| handler(options, Route::InMemory)),
    ("handler-client", |options| handler(options, Route::Client)),
    ("hardware-time", hardware_time),
    ("surface-in-and-out", aliasing),
    ("client-cache", client_cache),
    ("power-channels", power),
    ("shared-surfaces", shared_surfaces::run),
    ("shared-weights", shared_weights::run),
    ("forms", forms::run),
    ("cycles-in-memory", |options| cycles(options, Route::InMemory)),
    ("cycles-client", |options| cycles(options, Route::Client)),
    ("loaded-at-once", loaded_at_once),
];

/// fp16 and the fixed-point sums stay well below this share of the largest output.
pub const TOLERANCE: f32 = 0.01;

fn on(route: Route) -> Settings {
    Settings { route: Some(route), ..Settings::default() }
}

/// Leaves an experiment that asks about Apple's runtime when there is only the simulator.
macro_rules! needs_the_runtime {
    ($options:expr) => {
        if $options.settings().device == $crate::Device::Sim {
            let reason = "this is a question about Apple's runtime, not the arithmetic";
            return Ok(($crate::doctor::Status::Skipped, reason.into()));
        }
    };
}
pub(super) use needs_the_runtime;

fn judge(error: f32, remark: &str) -> Finding {
    Ok((
        if error <= TOLERANCE { Passed } else { Failed },
        format!("largest error {error:.1e} of the largest output{remark}"),
    ))
}

fn convolution(options: &Options, route: Route) -> Finding {
    let engine = open(options, on(route))?;
    let sample = Sample::convolutions(1, 33, 0)?;
    let loaded = engine.load(&sample.source)?;
    let attributes = match (&engine, &loaded.0) {
        (AnyEngine::Ane(engine), anekit_runtime::any::Either::Ane(program)) => {
            format!("; modelAttributes {}", engine.attributes(program)?)
        }
        _ => String::new(),
    };
    judge(sample.error(&engine, &loaded)?, &format!(" at width 33{attributes}"))
}

fn several_blobs(options: &Options) -> Finding {
    let engine = open(options, on(Route::InMemory))?;
    let sample = Sample::convolutions(3, 64, 0)?;
    judge(sample.error(&engine, &engine.load(&sample.source)?)?, " with three blobs in one file")
}

fn port_order(options: &Options) -> Finding {
    let inputs = [("mid", [1, 1, 1, 64]), ("zed", [1, 768, 1, 64]), ("abe", [1, 768, 1, 1])];
    let sample = Sample::new(&inputs, |builder, inputs| {
        let product = builder.op(OpKind::Mul, args![x = inputs[1], y = inputs[0]])?;
        builder.op(OpKind::Sub, args![x = product, y = inputs[2]])
    })?;
    let engine = open(options, options.settings().for_apple())?;
    let loaded = engine.load(&sample.source)?;
    let order: Vec<_> = loaded.1.inputs.iter().map(|port| port.name.as_str()).collect();
    judge(
        sample.error(&engine, &loaded)?,
        &format!("; declared mid, zed, abe; reported {}", order.join(", ")),
    )
}

fn request(engine: &AnyEngine) -> Result<AnyRequest> {
    let (program, _) = engine.load(&Sample::convolutions(1, 64, 0)?.source)?;
    engine.bind(&program, &[engine.surface(MIN_SURFACE_BYTES)?], &[engine.surface(MIN_SURFACE_BYTES)?])
}

fn handler(options: &Options, route: Route) -> Finding {
    struct Relay(Mutex<mpsc::Sender<Result<()>>>);
    impl Listener for Relay {
        fn finished(&self, _: u64, outcome: Result<()>) {
            let _ = self.0.lock().map(|sender| sender.send(outcome));
        }
    }
    needs_the_runtime!(options);
    let engine = open(options, Settings { always_use_handlers: true, ..on(route) })?;
    let mut request = request(&engine)?;
    let (sender, outcomes) = mpsc::channel();
    let bad = if route == Route::Client { Failed } else { Noted };
    if !engine.submit(&mut request, Arc::new(Relay(sender.into())), 0)? {
        return Ok((Noted, "requests take no handler, so threads stand in for the queue".into()));
    }
    Ok(match outcomes.recv_timeout(Duration::from_secs(3)) {
        Ok(Ok(())) => (Passed, "the handler fired".into()),
        Ok(Err(error)) => (bad, format!("the handler reported: {error}")),
        Err(_) => (bad, "the handler did not fire within 3 s".into()),
    })
}

fn hardware_time(options: &Options) -> Finding {
    needs_the_runtime!(options);
    let engine = open(options, Settings { hardware_time: true, ..on(Route::Client) })?;
    let mut request = request(&engine)?;
    engine.evaluate(&mut request)?;
    Ok((
        Noted,
        engine
            .hardware_time(&request)
            .map_or("unavailable".into(), |time| format!("{time:?} for one small convolution")),
    ))
}

fn aliasing(options: &Options) -> Finding {
    needs_the_runtime!(options);
    let engine = open(options, Settings { allow_aliasing: true, ..options.settings().for_apple() })?;
    let sample = Sample::new(&[("x", [1, 384, 1, 64])], |builder, x| {
        builder.op(OpKind::Add, args![x = x[0], y = x[0]])
    })?;
    let (program, _) = engine.load(&sample.source)?;
    let surface = [engine.surface(MIN_SURFACE_BYTES)?];
    surface[0].write(|bytes| bytes.as_chunks_mut().0.fill(f16::ONE.to_le_bytes()))?;
    let mut request = engine.bind(&program, &surface, &surface)?;
    let is_right = |bytes: &[u8]| {
        bytes[..MIN_SURFACE_BYTES].as_chunks().0.iter().all(|&half| f16::from_le_bytes(half).to_f32() == 8.0)
    };
    let outcome =
        (0..3).try_for_each(|_| engine.evaluate(&mut request)).and_then(|()| surface[0].read(is_right));
    Ok((
        Noted,
        match outcome {
            Ok(true) => "doubling in place three times is right".into(),
            Ok(false) => "it runs, and gives wrong numbers".into(),
            Err(error) => format!("it is refused: {error}"),
        },
    ))
}

fn client_cache(options: &Options) -> Finding {
    needs_the_runtime!(options);
    let fixed = Settings { fixed_key: Some(format!("doctor-{}", std::process::id())), ..on(Route::Client) };
    drop(anekit_apple::NeuralEngine::open(fixed.clone())?.load(&Sample::convolutions(1, 64, 1)?.source)?);
    let engine = open(options, fixed)?;
    let changed = Sample::convolutions(1, 64, 2)?;
    let compiles = anekit_apple::usage().compiles;
    let is_right = changed.error(&engine, &engine.load(&changed.source)?)? <= TOLERANCE;
    let seen =
        if anekit_apple::usage().compiles > compiles { "were compiled anew" } else { "counted as compiled" };
    Ok((
        Noted,
        format!(
            "changed files under one key {seen}, and the {} weights ran",
            if is_right { "new" } else { "old" }
        ),
    ))
}

fn power(options: &Options) -> Finding {
    needs_the_runtime!(options);
    let engine = open(options, options.settings().for_apple())?;
    let mut request = request(&engine)?;
    let started = Instant::now();
    let reading = match PowerMeter::start() {
        Ok(mut meter) => {
            while started.elapsed() < Duration::from_secs(2) {
                engine.evaluate(&mut request)?;
            }
            meter.read()
        }
        Err(reason) => Err(reason),
    };
    Ok((
        Noted,
        match reading {
            Err(reason) => format!("unavailable: {reason}"),
            Ok(reading) => {
                let watts = reading.watts().map_or("unavailable".into(), |watts| format!("{watts:.2} W"));
                let moved: Vec<_> = reading
                    .residency
                    .iter()
                    .map(|residency| format!("{} {:.2?}", residency.channel, residency.states))
                    .collect();
                format!(
                    "power under a light load: {watts}; state channels that moved: [{}]",
                    moved.join("; ")
                )
            }
        },
    ))
}

fn lift_limits() -> Result<()> {
    Limits { loaded: usize::MAX, compiles: usize::MAX, ..Limits::current()? }.set()
}

fn cycles(options: &Options, route: Route) -> Finding {
    const CYCLES: usize = 1000;
    const PATIENCE: Duration = Duration::from_secs(60);
    needs_the_runtime!(options);
    lift_limits()?;
    let engine = open(options, on(route))?;
    let started = Instant::now();
    let mut done = 0;
    while done < CYCLES && started.elapsed() < PATIENCE {
        if let Err(error) = engine.load(&Sample::convolutions(1, 64, done)?.source) {
            return Ok((Noted, format!("compile, load and unload failed after {done} cycles: {error}")));
        }
        done += 1;
    }
    Ok((Noted, format!("{done} cycles of compile, load and unload survived, in {:.0?}", started.elapsed())))
}

fn loaded_at_once(options: &Options) -> Finding {
    const MOST: usize = 160;
    needs_the_runtime!(options);
    lift_limits()?;
    let engine = open(options, options.settings().for_apple())?;
    let mut programs = Vec::new();
    while programs.len() < MOST {
        // A full engine shows as an eviction, by which the binding makes room.
        match engine.load(&Sample::convolutions(1, 64, programs.len())?.source) {
            Ok(_) if anekit_apple::usage().evictions > 0 => {
                return Ok((Noted, format!("the engine was full at {} programs", programs.len())));
            }
            Ok(program) => programs.push(program),
            Err(error) => return Ok((Noted, format!("{} programs loaded, then: {error}", programs.len()))),
        }
    }
    Ok((Noted, format!("{MOST} programs stayed loaded")))
}
