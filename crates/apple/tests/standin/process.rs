//! The stand-in's switches and counts, and a way to give a test a process of its own.

use std::path::PathBuf;
use std::process::{Command, Output};

const IN_CHILD: &str = "ANEKIT_TEST_IN_CHILD";

fn is_child() -> bool {
    std::env::var_os(IN_CHILD).is_some()
}

/// While held, no queued request ends.
pub fn hold(hold: bool) {
    symbol::<extern "C" fn(bool)>(c"standin_hold")(hold)
}

#[allow(dead_code, reason = "not every crate's tests wait")]
#[track_caller]
pub fn eventually(condition: impl Fn() -> bool) {
    let pause = || std::thread::sleep(std::time::Duration::from_millis(10));
    assert!(
        (0..6000).any(|_| {
            pause();
            condition()
        }),
        "it did not happen within a minute"
    );
}

pub fn symbol<T: Copy>(name: &std::ffi::CStr) -> T {
    let path = std::ffi::CString::new(std::env::var("STANDIN").unwrap()).unwrap();
    // SAFETY: both names end in NUL, and each test asks for a function by its prototype in `standin.h`.
    unsafe {
        let address = libc::dlsym(libc::dlopen(path.as_ptr(), libc::RTLD_NOW), name.as_ptr());
        assert!(!address.is_null(), "the stand-in has no {name:?}");
        std::mem::transmute_copy(&address)
    }
}

/// The stand-in's counts of objects, surfaces and loaded programs.
pub fn live() -> [i64; 3] {
    [0, 1, 2].map(|counter| symbol::<extern "C" fn(u32) -> i64>(c"standin_live")(counter))
}

/// What either route has staged under a temporary folder.
pub fn staged(temporary: &std::path::Path) -> Vec<PathBuf> {
    let list = |folder| std::fs::read_dir(temporary.join(folder)).into_iter().flatten().flatten();
    let clients = list("").filter(|entry| entry.file_name().to_string_lossy().starts_with("anekit-"));
    list("standin").chain(clients).map(|entry| entry.path()).collect()
}

/// Runs the calling test again in `copies` new processes at once, where it runs `body`. That is because
/// the stand-in's switches, cache and counts belong to a whole process. A child gets no outputs back.
pub fn in_children(copies: usize, variables: &[(&str, &str)], body: impl FnOnce()) -> Vec<Output> {
    if is_child() {
        // A test may loop over several settings, but each child was started for just one.
        static RAN: std::sync::Once = std::sync::Once::new();
        RAN.call_once(body);
        return Vec::new();
    }
    // The harness names each thread after its test.
    let thread = std::thread::current();
    let test = thread.name().unwrap();
    let temporary = tempfile::tempdir().unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([test, "--exact", "--nocapture"]).env(IN_CHILD, "1").env("TMPDIR", temporary.path());
    command.env("ANEKIT_CACHE_DIR", temporary.path().join("cache"));
    command.env_remove("STANDIN_LOG").envs(variables.iter().copied());
    command.stdout(std::process::Stdio::piped()).stderr(std::process::Stdio::piped());
    let children: Vec<_> = (0..copies).map(|_| command.spawn().unwrap()).collect();
    let outputs: Vec<_> = children.into_iter().map(|child| child.wait_with_output().unwrap()).collect();
    for output in &outputs {
        assert!(String::from_utf8_lossy(&output.stdout).contains("running 1 test"), "{test} was not found");
        if output.status.success() {
            assert_eq!(staged(temporary.path()), [""; 0].map(PathBuf::from));
        }
    }
    outputs
}

#[track_caller]
pub fn assert_clean(outputs: Vec<Output>) {
    for output in outputs {
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && errors.is_empty(), "{}: {errors}", output.status);
    }
}

/// Runs `body` in a process of its own, which must pass, leak nothing and draw no complaint.
#[track_caller]
pub fn isolated(variables: &[(&str, &str)], body: impl FnOnce()) {
    assert_clean(in_children(1, variables, body));
}
