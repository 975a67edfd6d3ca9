//! What a provider is asked to start.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::BoxStream;

use super::Loopback;
use crate::error::{ErrorCode, Result};
use crate::text;

/// The longest argument that Linux passes to a program, less its closing NUL.
pub const MAX_ARGUMENT_BYTES: usize = 128 * 1024 - 1;

/// Input that is too large to hold.
pub trait Feed: Send + Sync {
    /// Its bytes. An error ends the program.
    fn chunks(&self) -> BoxStream<'static, Result<Bytes>>;
}

/// A command line and its input.
#[derive(Clone, Default)]
pub struct Program {
    /// The program and its arguments.
    pub argv: Vec<String>,
    /// Variables to set beside the sandbox's own.
    ///
    /// One that is empty is unset.
    pub env: Vec<(String, String)>,
    /// Where it runs, from the workspace.
    pub folder: String,
    /// Standard input. Readers go by its length, since not every transport can signal its end.
    pub stdin: Bytes,
    /// What follows `stdin`, in a container. Such a program has an exec to itself, since the runner would copy every byte twice.
    pub feed: Option<Arc<dyn Feed>>,
    /// What it may reach on the loopback.
    pub loopback: Option<Arc<dyn Loopback>>,
    /// Whether it is part of an install through the gateway, which in a container needs the runner.
    pub needs_runner: bool,
    /// Whether `stdin` is code for a stateful sandbox's interpreter, which `argv` would start.
    pub is_for_interpreter: bool,
    /// Whether its sandbox must have no egress proxy, so that a runner first ends any that it finds.
    pub is_sealed: bool,
    /// Whether it is the agent's own code or command, which has the last project's environment, and whose result can tell of what happened between calls.
    pub is_agents: bool,
}

impl Program {
    /// The same, where Python holds back nothing that it prints, which a timeout would lose. `own` are the operator's variables.
    pub fn unbuffered(mut self, own: &std::collections::BTreeMap<String, String>) -> Self {
        const NAME: &str = "PYTHONUNBUFFERED";
        self.env.extend((!own.contains_key(NAME)).then(|| (NAME.into(), "1".into())));
        self
    }

    /// A program with no input.
    pub fn new<S: Into<String>>(argv: impl IntoIterator<Item = S>) -> Self {
        Self { argv: argv.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// Runs an agent's code, as [`Self::for_source`] does.
    pub fn for_code(
        runtime: &[String],
        language: &str,
        source: &str,
        max_argument: usize,
    ) -> Result<Self> {
        let is_python = language == "python" && runtime.last().is_some_and(|option| option == "-c");
        let script = is_python.then(|| super::python::script(source));
        Self::for_source(runtime, language, script.as_deref().unwrap_or(source), max_argument)
    }

    /// Runs `source` as the last argument of `runtime`.
    ///
    /// Source of over `max_argument` bytes travels on standard input, to a loader in `language`.
    pub fn for_source(
        runtime: &[String],
        language: &str,
        source: &str,
        max_argument: usize,
    ) -> Result<Self> {
        let mut program = Self::new(runtime);
        if source.len() <= max_argument {
            program.argv.push(source.to_owned());
            return Ok(program);
        }
        program.argv.push(loader(language, source.len()).ok_or_else(|| {
            ErrorCode::SourceTooLong
                .error(format!(
                    "{} code is limited to {max_argument} bytes here",
                    text::name(language)
                ))
                .with_hint("write it to a file and run that")
        })?);
        program.stdin = Bytes::copy_from_slice(source.as_bytes());
        Ok(program)
    }
}

fn loader(language: &str, length: usize) -> Option<String> {
    Some(match language {
        "python" => format!(
            "exec(compile((lambda os, sys: (sys.stdin.buffer.read({length}).decode(), \
             os.dup2(os.open(os.devnull, 0), 0))[0])(__import__('os'), __import__('sys')), \
             '<string>', 'exec'))"
        ),
        "node" | "javascript" | "js" => format!(
            "(0, eval)(((fs, code) => {{ for (let at = 0, got = 1; got && at < code.length; \
             at += got) got = fs.readSync(0, code, at, code.length - at); return String(code) }})\
             (require('fs'), Buffer.alloc({length})))"
        ),
        "sh" | "bash" => format!("eval \"$(head -c {length})\" </dev/null"),
        _ => return None,
    })
}
