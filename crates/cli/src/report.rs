//! The `--report` flag.

use std::path::{Path, PathBuf};

use anekit_formats::output::File;

use crate::console::say;
use crate::failure::Outcome;
use crate::output;

#[derive(clap::Args)]
pub struct ReportFlag {
    /// Also write a self-contained page with charts
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
}

/// Where the page goes, if one was asked for.
pub struct Report(Option<File>);

impl ReportFlag {
    /// Refuses a path that cannot be a page, before any long work.
    pub fn claim(&self, inputs: &[&Path]) -> Outcome<Report> {
        output::claim(self.report.as_deref(), "--report", inputs).map(Report)
    }
}

impl Report {
    pub fn save(&self, html: impl FnOnce() -> String) -> Outcome {
        let Some(file) = &self.0 else { return Ok(()) };
        file.write(html().as_bytes())?;
        say(format_args!("wrote {}", file.path().display()));
        Ok(())
    }
}
