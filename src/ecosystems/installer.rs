//! Turns accepted specs into the installer's command line.

use indexmap::IndexMap;

use crate::error::{Error, ErrorCode, Result};
use crate::text;

/// The operator's installers: an argv prefix for each ecosystem.
#[derive(Debug, Clone, Default, serde::Deserialize, serde::Serialize)]
#[serde(transparent)]
pub struct Installer {
    prefixes: IndexMap<String, Vec<String>>,
}

impl Installer {
    /// `pip install` for python, which is what the host's own providers run.
    pub fn stock() -> Self {
        Self { prefixes: [(super::DEFAULT.into(), vec!["pip".into(), "install".into()])].into() }
    }

    /// The same, with these installers too.
    pub fn with(mut self, more: impl IntoIterator<Item = (String, Vec<String>)>) -> Self {
        self.prefixes.extend(more);
        self
    }

    /// Refuses an empty prefix or token.
    pub fn check(&self) -> Result<()> {
        check_prefixes("package_installers", &self.prefixes)
    }

    /// The argv prefix of `ecosystem`, if it has one.
    pub fn get(&self, ecosystem: &str) -> Option<&[String]> {
        self.prefixes.get(ecosystem).map(Vec::as_slice)
    }

    /// The declared ecosystems, in the operator's order.
    pub fn ecosystems(&self) -> impl Iterator<Item = &str> {
        self.prefixes.keys().map(String::as_str)
    }

    /// The argv prefix of `ecosystem`. `subject` is who the error blames if there is none.
    pub fn prefix(&self, ecosystem: &str, subject: &str) -> Result<&[String]> {
        self.get(ecosystem).ok_or_else(|| {
            Error::capability(subject, format!("package_ecosystem:{}", text::name(ecosystem)))
        })
    }

    /// The prefix, then one argument for each spec. The specs are validated first.
    pub fn argv(&self, specs: &[String], ecosystem: &str, subject: &str) -> Result<Vec<String>> {
        let prefix = self.prefix(ecosystem, subject)?;
        super::validate(specs, ecosystem)?;
        Ok([prefix, specs].concat())
    }
}

/// `argv`, quoted so that a POSIX shell splits it back into the same arguments.
pub fn shell_command(argv: &[String]) -> Result<String> {
    shlex::try_join(argv.iter().map(String::as_str))
        .map_err(|_| ErrorCode::BadRequest.error("a command cannot hold a NUL character"))
}

/// Checks the argv prefixes under the config key `key`.
pub fn check_prefixes(key: &str, prefixes: &IndexMap<String, Vec<String>>) -> Result<()> {
    for (name, prefix) in prefixes {
        let is_blank = |token: &String| token.trim().is_empty() || token.contains('\0');
        if is_blank(name) || prefix.is_empty() || prefix.iter().any(is_blank) {
            return Err(ErrorCode::BadConfig.error(format!(
                "{key}.{} needs a program and its arguments, none of them empty, \
                 as in [program, argument]",
                text::name(name)
            )));
        }
    }
    Ok(())
}
