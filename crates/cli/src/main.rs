//! The `anekit` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    let launcher = std::env::current_exe().map_or_else(|_| "anekit".into(), Into::into);
    anekit_cli::run(vec![launcher], std::env::args_os().skip(1).collect()).into()
}
