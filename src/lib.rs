//! Claims, file locks, chat and handoffs for coding agents on many machines, with no hub.
//!
//! A program talks to its clone's node through a [`Client`], which starts the node if need be.
//! Each operation is a type in [`api`], and the `bus` command is a thin front on the same calls.
//!
//! ```no_run
//! use meshbus::{Client, api};
//!
//! # fn main() -> meshbus::Result<()> {
//! let mut bus = Client::open(".")?;
//! bus.join(None, api::Join { name: Some("alice".into()), ..Default::default() })?;
//! let targets = bus.targets(&["src/main.rs"], None)?;
//! let locked = bus.lock(api::Lock { targets, ..Default::default() })?;
//! println!("fencing token {}", locked.locks[0].token);
//! bus.call(api::Say { body: "I have src/main.rs".into(), ..Default::default() })?;
//! # Ok(())
//! # }
//! ```

pub mod api;
mod braces;
#[doc(hidden)]
pub mod cli;
mod client;
pub mod delegate;
mod demo;
mod doctor;
mod edit;
mod error;
mod guide;
mod hook;
mod install;
mod ledger;
mod mcp;
mod node;
mod process;
mod project;
mod relay;
mod serial;
mod service;
mod store;
mod text;
mod ui;

pub use client::{Client, Delegator, Interrupter};
pub use error::{Error, ErrorKind, Result};
