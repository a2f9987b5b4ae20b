//! The binary, driven as users drive it.

mod admission;
mod bad_input;
mod claims;
mod delegation;
mod delegation_mesh;
mod handoffs;
mod history;
mod hook_edits;
mod hook_turns;
mod identity;
mod install;
mod library;
mod locks;
mod managed_server;
mod mcp;
mod network;
#[path = "../support/opencode.rs"]
mod opencode;
mod operation;
mod output;
mod page;
mod process;
mod readme;
mod recovery;
mod session;
mod story;
#[path = "../support/mod.rs"]
mod support;
mod talk;
