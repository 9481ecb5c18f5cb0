//! The `--report` flag.

use std::path::PathBuf;

use crate::console::{say, write_file};
use crate::failure::{Failure, Outcome};

#[derive(clap::Args)]
pub struct ReportFlag {
    /// Also write a self-contained page with charts
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
}

impl ReportFlag {
    /// Refuses a path that cannot be a page, before any long work.
    pub fn check(&self) -> Outcome {
        let Some(path) = &self.report else { return Ok(()) };
        let problem = match path {
            _ if path.is_dir() => "it is a folder; name a file",
            _ if path.exists() && !path.is_file() => "it is not an ordinary file",
            _ if !std::path::absolute(path).is_ok_and(|path| path.with_file_name("").is_dir()) => {
                "its folder does not exist"
            }
            _ => return Ok(()),
        };
        Err(Failure::Input(format!("cannot write the report to {}: {problem}", path.display())))
    }

    pub fn save(&self, html: impl FnOnce() -> String) -> Outcome {
        let Some(path) = &self.report else { return Ok(()) };
        write_file(path, html().as_bytes())?;
        say(format_args!("wrote {}", path.display()));
        Ok(())
    }
}
