//! The core of ak-sandbox: everything that decides what an agent may do, and that does it.
//!
//! Imports run one way: `py` -> [`session`] -> [`providers`], [`gateway`] -> [`runner`] ->
//! [`policy`], [`exec`] -> [`config`] -> [`ecosystems`] -> [`error`], [`text`]. Only `py`, behind
//! the `python` feature, knows of Python.

pub mod config;
pub mod ecosystems;
pub mod error;
pub mod exec;
pub mod gateway;
pub mod policy;
pub mod providers;
pub mod runner;
pub mod session;
pub mod text;

#[cfg(feature = "python")]
mod py;
