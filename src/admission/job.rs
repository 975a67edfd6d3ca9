//! What a caller asks of a job: a command that runs on in the sandbox after its call has been answered.

use serde::Deserialize;

use crate::error::{ErrorCode, Result};
use crate::reply::Window;
use crate::text::pattern;

/// A job's id, which is safe as a file's name.
#[derive(Debug, Clone)]
pub struct JobId(String);

impl JobId {
    /// Fails unless `id` is like the ids of the host's tasks.
    pub fn new(id: String) -> Result<Self> {
        match pattern!(r"^[0-9A-Za-z][0-9A-Za-z-]{0,63}$").is_match(&id) {
            true => Ok(Self(id)),
            false => Err(ErrorCode::BadRequest.error("a job's id is up to 64 letters and digits")),
        }
    }

    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// One look at a job.
#[derive(Debug, Clone, Deserialize)]
pub struct Watch {
    /// Whether the job is ended first.
    pub cancels: bool,
    /// The seconds to wait for more output, or for the job's end.
    pub wait: f64,
    /// Which part of its output is wanted.
    pub window: Window,
}
