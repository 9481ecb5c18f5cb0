//! `anekit completions`.

use crate::console::print;
use crate::failure::Outcome;

#[derive(clap::Args)]
pub struct Arguments {
    shell: clap_complete::Shell,
}

pub fn run(Arguments { shell }: Arguments) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut crate::command(), "anekit", &mut script);
    print(String::from_utf8_lossy(&script))
}
