//! Work that no call waits for, and that must clean up before the process exits.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::gateway::Budget;

/// What all of one process's providers share.
#[derive(Clone, Default)]
pub struct Worker {
    pub(super) budget: Arc<Budget>,
    tasks: TaskTracker,
    exiting: CancellationToken,
}

impl Worker {
    /// Stops every provider's background work, and waits until its sandboxes are gone.
    pub async fn shut_down(&self) {
        self.exiting.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

/// One provider's background work.
pub struct Background {
    /// Tells the work to clean up and end.
    pub stop: CancellationToken,
    tasks: TaskTracker,
    workers_tasks: TaskTracker,
}

impl Background {
    pub(super) fn new(worker: &Worker) -> Self {
        Self {
            stop: worker.exiting.child_token(),
            tasks: TaskTracker::new(),
            workers_tasks: worker.tasks.clone(),
        }
    }

    pub(super) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.workers_tasks.spawn(self.tasks.track_future(work));
    }

    /// Stops the work for good, and waits until its sandboxes are gone.
    pub async fn shut_down(&self) {
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}
