//! Asks the operator's rule about names beyond the request, once each.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::Mutex;

use crate::policy::SpecRule;

/// The most specs that it is asked about in one install.
const MAX_QUESTIONS: usize = 1000;

pub(super) struct OperatorRule {
    rule: Arc<dyn SpecRule>,
    answers: Mutex<HashMap<String, bool>>,
}

impl OperatorRule {
    pub fn new(rule: Arc<dyn SpecRule>) -> Self {
        Self { rule, answers: Mutex::default() }
    }

    /// The first of `specs` that the rule accepts.
    pub async fn first_accepted(&self, specs: Vec<String>) -> Option<String> {
        let mut answers = self.answers.lock().await;
        for spec in specs {
            if !answers.contains_key(&spec) && answers.len() < MAX_QUESTIONS {
                let is_accepted = self.rule.check(vec![spec.clone()]).await.is_ok();
                answers.insert(spec.clone(), is_accepted);
            }
            if answers.get(&spec) == Some(&true) {
                return Some(spec);
            }
        }
        None
    }
}
