//! The core of ak-sandbox: everything that decides what an agent may do, and that does it.
//!
//! [`engine`] runs every call. `docs/architecture.md` has the layout. Only `py`, behind the `python` feature, knows of Python.

// The future of a call holds those of an install and of a build, each deep.
#![recursion_limit = "256"]

pub mod admission;
pub mod audit;
pub mod config;
mod credential_command;
pub mod descriptors;
pub mod ecosystems;
pub mod edit;
pub mod egress;
pub mod engine;
pub mod error;
pub mod exec;
pub mod gateway;
pub mod guest;
pub mod notice;
pub mod policy;
pub mod providers;
pub mod reply;
pub mod runner;
pub mod session;
pub mod state;
mod sync;
pub mod text;
mod tls;
pub mod trace;

#[cfg(feature = "python")]
mod py;
