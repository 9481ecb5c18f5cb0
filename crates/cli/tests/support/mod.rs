//! Runs the `anekit` binary as a user would.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde_json::Value;

pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(path)
}

/// The content of every file under a folder, and `None` for each folder and link, by relative path.
pub fn snapshot(folder: &Path) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let mut all = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap().flatten() {
        let name = PathBuf::from(entry.file_name());
        let kind = entry.file_type().unwrap();
        if kind.is_dir() {
            all.extend(
                snapshot(&entry.path()).into_iter().map(|(inner, content)| (name.join(inner), content)),
            );
        }
        all.insert(name, kind.is_file().then(|| fs::read(entry.path()).unwrap()));
    }
    all
}

pub fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for (name, content) in snapshot(from) {
        match content {
            Some(content) => fs::write(to.join(name), content).unwrap(),
            None => fs::create_dir(to.join(name)).unwrap(),
        }
    }
}

/// A tiny checkpoint, with the answers that transformers gave for it.
pub struct Fixture {
    pub folder: PathBuf,
    pub expected: Value,
}

impl Fixture {
    pub fn named(name: &str) -> Self {
        let folder = fixture("models").join(name);
        let expected = serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap()).unwrap();
        Self { folder, expected }
    }

    pub fn string(&self, key: &str) -> &str {
        self.expected[key].as_str().unwrap()
    }

    /// The command that should give `expected["greedy"]`, once it has a model and a device.
    pub fn greedy(&self) -> Anekit {
        anekit("generate --raw --temperature 0 --max-tokens 32").arg(self.string("prompt"))
    }
}

pub struct Anekit(Command);

/// Starts a command line from words that hold no spaces.
pub fn anekit(words: &str) -> Anekit {
    let mut command = Command::new(env!("CARGO_BIN_EXE_anekit"));
    // A mistyped path must not be looked up on the hub.
    command.env("HF_HUB_OFFLINE", "1");
    Anekit(command).words(words)
}

impl Anekit {
    pub fn words(mut self, words: &str) -> Self {
        self.0.args(words.split_whitespace());
        self
    }

    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.0.arg(argument);
        self
    }

    pub fn model(self, model: impl AsRef<OsStr>) -> Self {
        self.arg("--model").arg(model)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    pub fn without_inherited_env(mut self) -> Self {
        self.0.env_clear();
        self
    }

    pub fn within(mut self, folder: impl AsRef<Path>) -> Self {
        self.0.current_dir(folder);
        self
    }

    pub fn stdin(mut self, text: &str) -> Self {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(text.as_bytes()).and_then(|()| file.rewind()).unwrap();
        self.0.stdin(file);
        self
    }

    pub fn stdin_from(mut self, path: &Path) -> Self {
        self.0.stdin(fs::File::open(path).unwrap());
        self
    }

    pub fn stdout(mut self, sink: impl Into<Stdio>) -> Self {
        self.0.stdout(sink);
        self
    }

    /// Starts the command in the background, and discards what it prints.
    pub fn spawn(mut self) -> Child {
        self.0.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    }

    /// Has the system refuse to grow a file past this many blocks of 512 or 1024 bytes, as the shell counts.
    pub fn with_file_limit(self, blocks: usize) -> Self {
        self.after(&format!("ulimit -f {blocks}"))
    }

    pub fn with_memory_limit(self, kilobytes: usize) -> Self {
        self.after(&format!("ulimit -v {kilobytes}"))
    }

    /// Undoes any `nohup` that the tests themselves run under.
    pub fn hearing_hangups(mut self) -> Self {
        let reset = || {
            // SAFETY: `signal` may be called between fork and exec.
            unsafe { libc::signal(libc::SIGHUP, libc::SIG_DFL) };
            Ok(())
        };
        // SAFETY: that call is all that `reset` does.
        unsafe { std::os::unix::process::CommandExt::pre_exec(&mut self.0, reset) };
        self
    }

    /// Runs in a shell that has run `setup`. Set the folder and the standard streams after this.
    pub fn after(self, setup: &str) -> Self {
        let mut shell = Command::new("sh");
        shell.arg("-c").arg(format!("{setup} && exec \"$0\" \"$@\""));
        shell.arg(self.0.get_program()).args(self.0.get_args());
        shell.envs(self.0.get_envs().filter_map(|(name, value)| Some((name, value?))));
        Self(shell)
    }

    #[track_caller]
    pub fn exits(mut self, code: i32) -> Printed {
        let output = self.0.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        let printed = Printed { stdout: text(output.stdout), stderr: text(output.stderr) };
        assert_eq!(output.status.code(), Some(code), "{:?}\n{}", self.0, printed.stderr);
        printed
    }

    #[track_caller]
    pub fn json(self) -> Value {
        self.arg("--json").exits(0).json()
    }

    /// Expects no result, and one error that holds each of `phrases`.
    #[track_caller]
    pub fn fails(self, code: i32, phrases: &[&str]) {
        let Printed { stdout, stderr } = self.exits(code);
        assert_eq!(stdout, "");
        assert!(stderr.starts_with("error: ") && stderr.matches("error: ").count() == 1, "{stderr}");
        for phrase in phrases {
            assert!(stderr.contains(phrase), "{phrase:?} is not in: {stderr}");
        }
    }
}

pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

impl Printed {
    /// Fails unless stdout is one JSON value and nothing else.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}
