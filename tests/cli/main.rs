//! The binary, driven as users drive it.

mod admission;
mod bad_input;
mod claims;
mod handoffs;
mod history;
mod identity;
mod library;
mod locks;
mod network;
mod output;
mod process;
mod recovery;
mod story;
#[path = "../support/mod.rs"]
mod support;
mod talk;
