//! What goes round an agent's Python code: in a process of its own, or in a stateful sandbox's interpreter.

mod report;

pub use self::report::Report;
pub(super) use self::report::START as REPORT_MARK;
use crate::guest::{GuestProgram, literal};
use crate::notice::{Code, Notice};
use crate::text::{self, pattern};

/// The exit code with which [`interpreter`] says that there was an earlier one, whose variables are gone.
pub const REPLACED: i32 = 3;

/// Tells the runner that a command starts the [`interpreter`], and whether that must find conda's libraries.
/// `conda_places.py` has it too.
pub const STARTS_INTERPRETER: &str = "AK_STARTS_INTERPRETER";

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

/// What to say of code that has failed to compile at a line in IPython's own syntax.
pub fn about_magic(stderr: &str) -> Option<Notice> {
    let line = pattern!(
        r"(?m)^ +(?:\w+ *= *)?((?:%%?[a-z]|!|pip3? +install ).*)\n *\^+\nSyntaxError: invalid syntax\n?\z"
    );
    let line = line.captures(stderr)?.get(1)?.as_str();
    let remedy = match line {
        _ if pattern!(r"^[%!]? *(python3? -m |uv )?(pip3?|conda|npm) +(install|add)")
            .is_match(line) =>
        {
            "use install_packages"
        }
        _ if pattern!(r"^%(matplotlib|config)").is_match(line) => {
            "leave it out, since plt.show() saves figures"
        }
        _ if pattern!(r"^(!|%%(bash|sh)|%(ls|cat|pwd|run|pip)\b)").is_match(line) => {
            "use run_command"
        }
        _ if line.starts_with("%%writefile") => "use write_sandbox_file",
        _ => "leave it out, or write it in Python",
    };
    Some(Code::NotPython.saying(format!(
        "none of the code ran, since `{}` is IPython's syntax and this is plain Python; {remedy}",
        text::detail(&text::clip(line, 80))
    )))
}
