//! The commands, their output and their exit codes. One binary, since each takes a while to link.

mod chat;
mod compile;
mod flags;
mod generate;
mod models;
mod perplexity;
mod run;
#[path = "../support/mod.rs"]
mod support;
mod train;
