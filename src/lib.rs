//! The core of ak-sandbox: everything that decides what an agent may do, and that does it.
//!
//! Imports run one way: `py` -> [`session`] -> [`egress`] -> [`audit`], [`providers`], [`gateway`] -> [`runner`] ->
//! [`policy`], [`exec`] -> [`config`] -> [`ecosystems`] -> [`error`], [`notice`], [`text`], [`trace`]. Only `py`, behind
//! the `python` feature, knows of Python.

pub mod audit;
pub mod config;
pub mod descriptors;
pub mod ecosystems;
pub mod egress;
pub mod error;
pub mod exec;
pub mod gateway;
pub mod notice;
pub mod policy;
pub mod providers;
pub mod runner;
pub mod session;
pub mod text;
mod tls;
pub mod trace;

#[cfg(feature = "python")]
mod py;
