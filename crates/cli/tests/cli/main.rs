//! The commands, their output and their exit codes. One binary, since each takes a while to link.

mod adapters;
mod bench;
mod cache;
mod chat;
mod chat_data;
mod check;
mod compile;
mod doctor;
mod downloads;
mod embed;
mod estimate;
mod flags;
mod generate;
mod inspect;
mod large;
mod models;
mod outputs;
mod perplexity;
mod rerank;
mod run;
mod schema;
mod sizes;
#[path = "../support/mod.rs"]
mod support;
mod train;
mod transcribe;
mod verify;
