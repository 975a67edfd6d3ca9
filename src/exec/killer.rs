//! The command lines that mark a call's processes in a container, and that kill them.

use super::{MARKER_ENV, Marker};

/// The shell that containers are expected to have, unless `shell: false` says otherwise.
pub const SHELL: &str = "/bin/sh";

/// Which processes the killer may pause while it searches.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KillScope {
    /// All of them. Nothing can outrun the search, but it is only safe in a container of our own.
    Container,
    /// Only those that it is about to kill.
    Marked,
}

/// Runs `script` with `arguments` as `$1` and onwards.
pub fn shell_script<S: Into<String>>(
    script: &str,
    arguments: impl IntoIterator<Item = S>,
) -> Vec<String> {
    let shell = [SHELL, "-c", script, "ak-sandbox"].map(String::from);
    shell.into_iter().chain(arguments.into_iter().map(Into::into)).collect()
}

/// Runs `prelude`, and then `argv` with both marks of `marker`.
pub fn launch(prelude: &str, argv: &[String], marker: &Marker) -> Vec<String> {
    // The lock limit is -w in dash, and -x in bash and busybox.
    let script = format!(
        "{prelude}export {MARKER_ENV}=\"$1\"; {{ ulimit -S -w \"$2\" || ulimit -S -x \"$2\"; }} \
         2>/dev/null; shift 2; exec \"$@\""
    );
    shell_script(&script, marks(marker).into_iter().chain(argv.iter().cloned()))
}

/// Kills what carries any of `markers`, with its descendants and their sessions. Spares PID 1.
pub fn kill(markers: &[Marker], scope: KillScope) -> Vec<String> {
    let scope = match scope {
        KillScope::Container => "container",
        KillScope::Marked => "marked",
    };
    let arguments = std::iter::once(scope.to_owned()).chain(markers.iter().flat_map(marks));
    shell_script(include_str!("kill.sh"), arguments)
}

fn marks(marker: &Marker) -> [String; 2] {
    [marker.as_str().to_owned(), marker.lock_limit().to_string()]
}
