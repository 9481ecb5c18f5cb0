//! Times one dispatch of a tiny program, and counts the heap allocations in it.
//!
//! On a Mac this is the whole cost of a call. `scripts/check-standin --bench` runs it against a stand-in that
//! answers at once, which leaves our own share and that of GNUstep's messages.

use std::time::Instant;

use anekit::engine::{Engine, Pending, Request};
use anekit::{Device, Options, Runtime};

#[path = "../tests/standin/allocations.rs"]
mod allocations;

const CALLS: usize = 20_000;
const ROUNDS: usize = 9;

fn report(name: &str, mut round: impl FnMut() -> anekit::Result<()>) -> anekit::Result<()> {
    round()?;
    let (mut times, before) = (Vec::with_capacity(ROUNDS), allocations::count());
    for _ in 0..ROUNDS {
        let started = Instant::now();
        round()?;
        times.push(started.elapsed().as_secs_f64() * 1e6 / CALLS as f64);
    }
    let allocated = allocations::count() - before;
    times.sort_by(f64::total_cmp);
    println!(
        "{name}: {:.2} microseconds a call; {allocated} allocations in {} calls",
        times[ROUNDS / 2],
        ROUNDS * CALLS
    );
    Ok(())
}

fn main() -> anekit::Result<()> {
    let ty = "tensor<fp16, [1, 16, 1, 64]>";
    let text =
        format!("program(1.3) {{ func main<ios18>({ty} x) {{ {ty} y = add(x = x, y = x); }} -> (y); }}");
    for runtime in [Runtime::InMemory, Runtime::Client] {
        let engine = Engine::open(&Options::new().device(Device::Ane).runtime(runtime))?;
        let program = engine.load(&text, &[])?;
        let mut request = program.request()?;
        report(&format!("{runtime}, blocking"), || (0..CALLS).try_for_each(|_| request.run()))?;

        let mut idle = (0..100).map(|_| program.request()).collect::<anekit::Result<Vec<_>>>()?;
        let mut pending: Vec<Pending> = Vec::with_capacity(idle.len());
        report(&format!("{runtime}, 100 queued"), || {
            for _ in 0..CALLS / 100 {
                pending.extend(idle.drain(..).map(Request::submit));
                pending.drain(..).try_for_each(|pending| pending.wait().map(|request| idle.push(request)))?;
            }
            Ok(())
        })?;
    }
    Ok(())
}
