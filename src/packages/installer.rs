//! Turns accepted specs into the installer's command line.

use indexmap::IndexMap;

use crate::error::{Error, Result};
use crate::text;

/// The operator's installers: an argv prefix for each ecosystem.
#[derive(Debug, Clone, Default, serde::Deserialize)]
#[serde(try_from = "IndexMap<String, Vec<String>>")]
pub struct Installer {
    prefixes: IndexMap<String, Vec<String>>,
}

impl TryFrom<IndexMap<String, Vec<String>>> for Installer {
    type Error = Error;

    fn try_from(prefixes: IndexMap<String, Vec<String>>) -> Result<Self> {
        check_prefixes("package_installers", &prefixes)?;
        Ok(Self { prefixes })
    }
}

impl Installer {
    /// The declared ecosystems, in the operator's order.
    pub fn ecosystems(&self) -> impl Iterator<Item = &str> {
        self.prefixes.keys().map(String::as_str)
    }

    /// The argv prefix of `ecosystem`. `subject` is who the error blames if there is none.
    pub fn prefix(&self, ecosystem: &str, subject: &str) -> Result<&[String]> {
        self.prefixes.get(ecosystem).map(Vec::as_slice).ok_or_else(|| {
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
        .map_err(|_| Error::Invalid("a command cannot hold a NUL character".into()))
}

/// Checks the argv prefixes under the config key `key`.
pub fn check_prefixes(key: &str, prefixes: &IndexMap<String, Vec<String>>) -> Result<()> {
    for (name, prefix) in prefixes {
        let is_blank = |token: &String| token.trim().is_empty() || token.contains('\0');
        if is_blank(name) || prefix.is_empty() || prefix.iter().any(is_blank) {
            return Err(Error::Config(format!(
                "{key}.{} needs a program and its arguments, none of them empty, \
                 as in [program, argument]",
                text::name(name)
            )));
        }
    }
    Ok(())
}
