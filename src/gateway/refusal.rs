//! Why the gateway did not serve something.

use crate::ecosystems::registry::Hide;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Refusal {
    /// A rule hides this version, or with none, the whole package.
    Hidden(Option<String>, Hide),
    /// Rules hide every release. The findings say which of them mattered.
    NothingLeft,
    /// Neither what is permitted or approved nor any dependency covers this version, or with none, the name.
    OutOfScope(Option<String>),
    /// Its page says that nothing on it may be installed, for this reason.
    Unusable(&'static str),
    /// No index has it.
    NotFound,
    /// Its page does not list the file.
    NotListed,
    /// It is a source archive, of which only what another sandbox builds is served.
    OnlyAsBuilt,
    /// This limit of ours was passed.
    Limit(String),
    /// The source of advisories failed in this way, which stops the install.
    Advisories(String),
    /// The registry, or the worker's disk, failed in this way.
    Failure(String),
}

impl Refusal {
    pub fn failure(cause: impl Into<String>) -> Self {
        Self::Failure(cause.into())
    }

    /// Why `subject` could not be read into a file: the worker's disk, or else what is in it.
    pub fn of_reading(subject: &str, error: std::io::Error) -> Self {
        match error.raw_os_error() {
            Some(_) => error.into(),
            None => {
                let cause = crate::text::detail(&error.to_string());
                Self::Failure(format!("{subject} cannot be read ({cause})"))
            }
        }
    }

    pub fn status(&self) -> u16 {
        match self {
            Self::NotFound => 404,
            Self::Hidden(..)
            | Self::NothingLeft
            | Self::OutOfScope(_)
            | Self::Unusable(_)
            | Self::NotListed
            | Self::OnlyAsBuilt
            | Self::Advisories(_)
            | Self::Limit(_) => 403,
            Self::Failure(_) => 502,
        }
    }
}

impl From<std::io::Error> for Refusal {
    fn from(error: std::io::Error) -> Self {
        if let Some(shortage) = crate::descriptors::shortage(&error) {
            return Self::Failure(shortage);
        }
        Self::Failure(format!(
            "the worker can write neither to package_cache_dir nor to its temporary directory ({error}); the operator must make room"
        ))
    }
}
