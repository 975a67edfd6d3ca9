//! What goes round an agent's Python code: in a process of its own, or in a stateful sandbox's interpreter.

mod report;

pub use self::report::Report;
use crate::guest::{GuestProgram, literal};

/// The exit code with which [`interpreter`] says that there was an earlier one, whose variables are gone.
pub const REPLACED: i32 = 3;

/// The source that runs `source` with its output flushed, its figures saved, and its functions fit for any pool.
pub fn script(source: &str) -> String {
    let plain = "exec(compile(SOURCE, '<string>', 'exec'), vars(__import__('__main__')))";
    format!(
        "exec(compile({} if __import__('sys').version_info >= (3, 8) else {plain:?}, '<ak-sandbox>', 'exec'), {{'SOURCE': {}}})",
        literal(&GuestProgram("script").called_with("SOURCE")),
        literal(source),
    )
}

/// The loader and the input of the command that starts the interpreter.
pub fn interpreter() -> (&'static str, String) {
    let loader = "exec(compile(__import__('sys').stdin.buffer.read(), '<ak-sandbox>', 'exec'), {})";
    (loader, GuestProgram("interpreter").source())
}
