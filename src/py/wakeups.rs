//! Wakes an event loop's tasks from threads that may not take the GIL, by a descriptor that the loop watches.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};

use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

use super::runtime::after_python_thread;

use crate::sync::lock;

struct Shared {
    signal: OwnedFd,
    woken: Mutex<Vec<u64>>,
}

/// One event loop's.
#[pyclass(frozen, module = "ak_sandbox._native")]
pub(super) struct Wakeups(Arc<Shared>);

/// Weak, so that a waker which tokio still has does not keep a closed loop's descriptor open.
struct TaskWaker(Weak<Shared>, u64);

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        after_python_thread(move || {
            let Some(shared) = self.0.upgrade() else { return };
            lock(&shared.woken).push(self.1);
            let _ = rustix::io::write(&shared.signal, &1u64.to_ne_bytes());
        });
    }
}

impl Wakeups {
    pub(super) fn waker(&self, number: u64) -> Waker {
        Waker::from(Arc::new(TaskWaker(Arc::downgrade(&self.0), number)))
    }
}

#[pymethods]
impl Wakeups {
    #[new]
    fn new() -> std::io::Result<Self> {
        let signal = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(Shared { signal, woken: Mutex::default() })))
    }

    /// What becomes readable when a task is woken.
    fn fileno(&self) -> i32 {
        self.0.signal.as_raw_fd()
    }

    /// The numbers of the tasks that have been woken since this was last called.
    fn take(&self) -> Vec<u64> {
        let _ = rustix::io::read(&self.0.signal, &mut [0; 8]);
        std::mem::take(&mut lock(&self.0.woken))
    }
}
