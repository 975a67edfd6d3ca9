//! The operator's code that has a say in a call. The core decides when it is asked, and what its answer means.

use std::sync::Arc;

use async_trait::async_trait;

use super::ApprovalRequest;
use crate::error::{Error, ErrorCode, Result};
use crate::policy::{SpecRule, Withheld};
use crate::text;

/// Runs the operator's rules and approver, each known by its dotted path. By default there are none, so a profile that
/// names one permits no install.
#[async_trait]
pub trait Hooks: Send + Sync {
    /// Fails if `rule` rejects `specs`. Says whether it answered within `seconds`.
    async fn run_rule(
        &self,
        rule: &str,
        _ecosystem: &str,
        _specs: &[String],
        _seconds: f64,
    ) -> Result<bool> {
        Err(cannot_run(rule))
    }

    /// `rule`, for the gateway to ask about other specs.
    fn rule(&self, rule: &str, _ecosystem: &str) -> Result<Arc<dyn SpecRule>> {
        Err(cannot_run(rule))
    }

    /// Fails with what is known to come later, so that nobody is asked about an install that cannot run.
    async fn before_approver(&self) -> Result<()> {
        Ok(())
    }

    /// Asks `approver`, which has `seconds` to answer.
    async fn ask_approver(
        &self,
        _approver: &str,
        _seconds: f64,
        _request: &ApprovalRequest,
    ) -> Result<Result<(), Withheld>> {
        Ok(Err(Withheld::NotAsked))
    }

    /// Hears that the call was not admitted, and what the approver was being asked, if it was.
    async fn refused(&self, _error: &Error, _asked: Option<&ApprovalRequest>) {}
}

fn cannot_run(rule: &str) -> Error {
    ErrorCode::RuleNotAsked.error(format!("package rule '{}' cannot be run here", text::name(rule)))
}
