//! What the store needs to know of an ecosystem whose files are worth keeping one by one, unpacked and compiled.

use std::io::{self, Write};

use serde::Serialize;

use super::registry::Content;
use crate::guest::GuestProgram;

/// Reads an ecosystem's files for the store. Its methods block.
pub trait Unpacking: Send + Sync {
    /// A Python program that fetches one file from the worker, and sends back its bytecode.
    fn compiler(&self) -> GuestProgram;

    /// The installer's option with which it compiles nothing.
    fn without_bytecode(&self) -> &'static str;

    /// The most memory that any method takes for a file of `size` bytes.
    fn cost(&self, size: u64) -> u64;

    /// What the file has.
    fn members(&self, content: &mut dyn Content) -> io::Result<Members>;

    /// The paths, as the file has them, of all that installing it writes.
    fn paths(&self, content: &mut dyn Content) -> io::Result<Vec<String>>;

    /// Writes the pack of the file's [`Members::plain`].
    fn pack_files(&self, content: &mut dyn Content, pack: &mut dyn Write) -> io::Result<()>;

    /// Writes the pack of the bytecode that the compiler has made of the file.
    fn pack_bytecode(
        &self,
        content: &mut dyn Content,
        compiled: &mut dyn Content,
        pack: &mut dyn Write,
    ) -> io::Result<()>;
}

/// What a file has, as `recording.py` is told it.
#[derive(Debug, Clone, Serialize)]
pub struct Members {
    /// The folder that shows where it has been installed.
    pub mark: String,
    /// The path, the CRC-32 and whether it is a program, of each member that an installer only copies.
    pub plain: Vec<(String, u32, bool)>,
    /// How many bytes those have.
    #[serde(skip)]
    pub size: u64,
    /// Whether it has so many modules that a sandbox to compile them in is worth making.
    #[serde(skip)]
    pub is_worth_compiling: bool,
}
