//! The core of ak-sandbox: everything that decides what an agent may do, and that does it.
//!
//! Imports run one way: `py` -> [`providers`] -> [`gateway`] -> [`profile`], [`exec`] ->
//! [`policy`] -> [`packages`] -> [`error`]. Only `py`, behind the `python` feature, knows of Python.

pub mod error;
pub mod exec;
pub mod gateway;
pub mod packages;
pub mod policy;
pub mod profile;
pub mod providers;
pub mod text;

#[cfg(feature = "python")]
mod py;
