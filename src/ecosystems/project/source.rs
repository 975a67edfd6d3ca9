//! A manifest's text, and places in it.

use std::sync::Arc;

use super::{Stop, shown};
use crate::text::{self, pattern};

/// A file of the workspace, as text.
#[derive(Debug)]
pub struct Source {
    /// Its path in the workspace.
    pub path: String,
    /// Its text, with no byte order mark.
    pub text: String,
}

impl Source {
    /// The file as a whole.
    pub fn whole(self: &Arc<Self>) -> Place {
        Place { source: Arc::clone(self), offset: None }
    }

    /// The place `offset` bytes into the text.
    pub fn at(self: &Arc<Self>, offset: usize) -> Place {
        Place { source: Arc::clone(self), offset: Some(offset) }
    }

    /// The place of `part`, which is a slice of the text.
    pub fn of(self: &Arc<Self>, part: &str) -> Place {
        self.at(part.as_ptr().addr().saturating_sub(self.text.as_ptr().addr()))
    }
}

/// Where something is written. It is shown as the file and the line.
#[derive(Debug, Clone)]
pub struct Place {
    source: Arc<Source>,
    offset: Option<usize>,
}

impl Place {
    /// The file's path in the workspace.
    pub fn path(&self) -> &str {
        &self.source.path
    }

    /// Refuses the project for what is written here. `why` must not quote it, since it may hold a password.
    pub fn refuse(&self, why: &str) -> Stop {
        Stop::invalid(format!("{self}: {}", text::detail(why)))
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&shown(self.path()))?;
        let Some(offset) = self.offset else { return Ok(()) };
        let breaks = pattern!(r"\r\n?|\n").find_iter(&self.source.text);
        write!(formatter, " line {}", 1 + breaks.take_while(|found| found.end() <= offset).count())
    }
}
