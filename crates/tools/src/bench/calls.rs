//! The suites about fixed costs: `dispatch` and `compile`.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anekit_runtime::Wrapper;
use anekit_tasks::engine::{Program, Request};

use super::rig::Loaded;
use super::timing::{self, Spread, milliseconds};
use super::workload::{Case, Form, Workload};
use super::{Device, Run};
use crate::Result;

const DEPTHS: [usize; 8] = [1, 2, 4, 8, 16, 32, 64, 127];
/// Each is a new program, which counts against the process's budget of compiles.
const COLD_COMPILES: usize = 3;
/// From the cache's root down to a bundle's E5 file.
const BUNDLE_DEPTH: usize = 6;

impl Run {
    pub(super) fn dispatch(&mut self) {
        const QUEUED: &str = "a queued call";
        let workload = Workload::conv(16, 64, 1);
        let time = self.time(workload);
        self.add("one small call").figure("ms", time).per_second(1.0, "calls/s");
        let loaded = match self.device() {
            Device::Cpu => return self.add(QUEUED).skip("the cpu has no queue"),
            Device::Sim => {
                return self.add(QUEUED).skip("no timings of the queue are published, so it has no estimate");
            }
            _ => workload
                .case()
                .map_err(anekit_runtime::Error::from)
                .and_then(|case| Ok((self.load_program(&case)?, case))),
        };
        for depth in DEPTHS {
            let time = match &loaded {
                Ok((program, _)) if depth > program.queue_depth() => {
                    let reason = format!("this Mac's queue holds {}", program.queue_depth());
                    self.add(QUEUED).at(depth as f64, "in flight").skip(reason);
                    continue;
                }
                Ok((program, case)) => self.queued(program, case, depth),
                Err(error) => Err(error.clone()),
            };
            self.add(QUEUED).at(depth as f64, "in flight").figure("ms", time).per_second(1.0, "calls/s");
        }
    }

    /// The milliseconds from one call's end to the next, while `depth` of them are in flight.
    fn queued(&self, program: &Program, case: &Case, depth: usize) -> Result<Spread> {
        let requests = (0..depth).map(|_| case.request(program)).collect::<Result<Vec<_>>>()?;
        let mut flying: VecDeque<_> = requests.into_iter().map(Request::submit).collect();
        let calls = depth.max(16);
        let time = timing::time(self.budget(), || {
            for _ in 0..calls {
                let oldest = flying.pop_front().expect("the queue stays full");
                flying.push_back(oldest.wait()?.submit());
            }
            Ok(())
        })?;
        for pending in flying {
            case.check(pending.wait()?.get("y")?.inner())?;
        }
        Ok(time.scaled(1.0 / calls as f64))
    }

    pub(super) fn compile(&mut self) {
        if self.device() == Device::Sim {
            return self.add("compile and load").skip("the estimator has no model of Apple's compiler");
        }
        for size in if self.settings.quick { [128, 256] } else { [128, 1024] } {
            // Weights that no earlier run has had are in no cache.
            let fresh = || Workload {
                form: Form::Matmul,
                seed: RandomState::new().hash_one(size),
                ..Workload::conv(size, size, 1)
            };
            let workloads = [(); COLD_COMPILES].map(|()| fresh());
            let began = SystemTime::now();
            let [cold, cached] = ["matmul, cold", "matmul, cached"];
            let time = self.load_times(&workloads, false);
            self.add(cold).at(size as f64, "cubed").figure("ms", time);
            if self.device() == Device::Cpu {
                self.add(cached)
                    .at(size as f64, "cubed")
                    .skip("the cpu packs its weights anew, and has no cache");
                continue;
            }
            let time = self.load_times(&workloads, true);
            self.add(cached).at(size as f64, "cubed").figure("ms", time);
            let result = self.add("compiled E5").at(size as f64, "cubed");
            match own_bundle_cache().and_then(|cache| e5_size(&cache, began, BUNDLE_DEPTH)) {
                Some(bytes) => _ = result.figure("bytes", Ok(Spread::of(vec![bytes as f64]))),
                None => result.skip("macOS left none where this process can read it"),
            }
        }
    }

    /// The time to a first result, since the cpu packs its weights only then.
    /// After their last use, the programs leave Apple's cache.
    fn load_times(&self, workloads: &[Workload], is_last_use: bool) -> Result<Spread> {
        let time = |workload: &Workload| {
            let case = workload.case()?;
            let (ms, mut loaded) =
                milliseconds(|| self.load(&case).and_then(|mut loaded| loaded.call().and(Ok(loaded))))?;
            if is_last_use && let Loaded::Engine(request) = &loaded {
                anekit_tasks::internal::purge_on_unload(request);
            }
            loaded.check(&case).and(Ok(ms))
        };
        Ok(Spread::of(workloads.iter().map(time).collect::<Result<_>>()?))
    }
}

fn own_bundle_cache() -> Option<PathBuf> {
    let caches = std::env::home_dir()?.join("Library/Caches");
    Some(caches.join(std::env::current_exe().ok()?.file_name()?).join("com.apple.e5rt.e5bundlecache"))
}

/// The size of an E5 file under `path` that was written since `began`.
fn e5_size(path: &Path, began: SystemTime, depth: usize) -> Option<u64> {
    if path.extension().is_some_and(|extension| extension == "e5") {
        let metadata = path.metadata().ok()?;
        return (metadata.modified().ok()? >= began).then_some(metadata.len());
    }
    let depth = depth.checked_sub(1)?;
    path.read_dir().ok()?.flatten().find_map(|entry| e5_size(&entry.path(), began, depth))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn finds_only_an_e5_file_of_this_run() {
        let cache = tempfile::tempdir().unwrap();
        let bundle = cache.path().join("24E248/AB12/AB12.bundle/H16G.bundle");
        std::fs::create_dir_all(&bundle).unwrap();
        std::fs::write(bundle.join("H16G.e5"), [0; 2688]).unwrap();
        let now = SystemTime::now();
        let minute = Duration::from_secs(60);
        assert_eq!(e5_size(cache.path(), now - minute, BUNDLE_DEPTH), Some(2688));
        assert_eq!(e5_size(cache.path(), now + minute, BUNDLE_DEPTH), None);
    }
}
