//! The `--report` flag.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::console::say;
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
            _ if !folder_of(path).is_ok_and(|folder| folder.is_dir()) => "its folder does not exist",
            _ => return Ok(()),
        };
        Err(Failure::Input(format!("cannot write the report to {}: {problem}", path.display())))
    }

    pub fn save(&self, html: impl FnOnce() -> String) -> Outcome {
        let Some(path) = &self.report else { return Ok(()) };
        let write = || {
            let staging = tempfile::tempdir_in(folder_of(path)?)?;
            let mut file = std::fs::File::create(staging.path().join("new"))?;
            file.write_all(html().as_bytes()).and_then(|()| file.sync_all())?;
            std::fs::rename(staging.path().join("new"), path)
        };
        write().map_err(|error| Failure::System(format!("cannot write {}: {error}", path.display())))?;
        say(format_args!("wrote {}", path.display()));
        Ok(())
    }
}

fn folder_of(path: &Path) -> io::Result<PathBuf> {
    Ok(std::path::absolute(path)?.with_file_name(""))
}
