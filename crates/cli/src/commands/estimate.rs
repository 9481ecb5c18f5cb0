//! `anekit estimate`.

use crate::failure::{Failure, Outcome};
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Arguments {}

pub fn run(_: Arguments, _: &Settings) -> Outcome {
    Err(Failure::Input("this build has no estimate command".into()))
}
