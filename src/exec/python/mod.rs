//! What goes round an agent's Python code: in a process of its own, or in a stateful sandbox's interpreter.

mod report;

pub use self::report::Report;

const SCRIPT: &str = concat!(include_str!("support.py"), include_str!("script.py"));
const SPAWN: &str = include_str!("spawn.py");
const INTERPRETER: &str = concat!(include_str!("support.py"), include_str!("interpreter.py"));
/// The exit code with which [`interpreter`] says that there was an earlier one, whose variables are gone.
pub const REPLACED: i32 = 3;

/// A JSON string is a Python one too.
fn literal(text: &str) -> String {
    serde_json::json!(text).to_string()
}

/// The source that runs `source` with its output flushed, its figures saved, and its functions fit for any pool.
pub fn script(source: &str) -> String {
    let plain = "exec(compile(SOURCE, '<string>', 'exec'), vars(__import__('__main__')))";
    format!(
        "exec(compile({} if __import__('sys').version_info >= (3, 8) else {plain:?}, '<ak-sandbox>', 'exec'), {{'SPAWN': {}, 'SOURCE': {}}})",
        literal(SCRIPT),
        literal(SPAWN),
        literal(source),
    )
}

/// The loader and the input of the command that starts the interpreter.
pub fn interpreter() -> (&'static str, String) {
    let loader = "exec(compile(__import__('sys').stdin.buffer.read(), '<ak-sandbox>', 'exec'), {})";
    // Its own imports must not find the workspace's files.
    let start = "PATH = __import__('sys').path[:]; __import__('sys').path[:] = filter(None, PATH)";
    (loader, format!("{start}; SPAWN = {}\n{INTERPRETER}", literal(SPAWN)))
}
