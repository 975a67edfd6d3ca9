//! A future of the core that the caller's own task polls, so that the core can call Python code and await it.
//!
//! That code then runs where it would without the core: in the caller's task, with its context and its cancellation.
//! `drive` in `_calls.py` is the other end. What needs tokio is spawned there, and wakes the task when it ends.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use pyo3::IntoPyObjectExt;
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;

use super::errors::raised;
use super::runtime::ForkLocal;
use super::wakeups::Wakeups;
use crate::error::{ErrorCode, Result};
use crate::sync::lock;

#[derive(Default)]
struct Mailbox {
    /// What the core wants awaited.
    awaitable: Option<Py<PyAny>>,
    /// What came of that.
    answer: Option<Result<Py<PyAny>>>,
}

/// A Python object whose methods a [`Work`] calls.
#[derive(Clone)]
pub(super) struct Callee {
    object: Arc<Py<PyAny>>,
    mailbox: Arc<Mutex<Mailbox>>,
}

impl Callee {
    pub fn new(object: &Bound<'_, PyAny>) -> Self {
        Self { object: Arc::new(object.clone().unbind()), mailbox: Arc::default() }
    }

    /// Calls a plain method.
    pub fn call(
        &self,
        method: &str,
        arguments: impl for<'py> PyCallArgs<'py>,
    ) -> Result<Py<PyAny>> {
        Python::attach(|py| {
            self.object.call_method1(py, method, arguments).map_err(|error| raised(py, error))
        })
    }

    /// Calls a method, has what it gives awaited, and hands the result to `read`.
    pub async fn wait<T>(
        &self,
        method: &str,
        arguments: impl for<'py> PyCallArgs<'py>,
        read: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>,
    ) -> Result<T> {
        let awaitable = self.call(method, arguments)?;
        lock(&self.mailbox).awaitable = Some(awaitable);
        let answer = std::future::poll_fn(|_| {
            lock(&self.mailbox).answer.take().map_or(Poll::Pending, Poll::Ready)
        })
        .await?;
        Python::attach(|py| read(answer.bind(py)).map_err(|error| raised(py, error)))
    }
}

type Pending = BoxFuture<'static, PyResult<Py<PyAny>>>;

/// A call that has not ended.
#[pyclass(frozen, module = "ak_sandbox._native")]
pub(super) struct Work {
    future: ForkLocal<Pending>,
    mailbox: Arc<Mutex<Mailbox>>,
}

impl Work {
    /// `future` may use `callee`, and no other.
    pub fn new<T: for<'py> IntoPyObject<'py>>(
        callee: &Callee,
        future: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Self {
        let future = async move {
            let value = future.await?;
            Python::attach(|py| value.into_py_any(py))
        };
        Self { future: ForkLocal::new(Box::pin(future)), mailbox: Arc::clone(&callee.mailbox) }
    }
}

#[pymethods]
impl Work {
    /// Goes on as far as it can. Gives whether it has ended, with its result; or else what to await and `resume` it
    /// with, or `None` to wait until `wakeups` has `number`.
    fn step(&self, wakeups: &Wakeups, number: u64) -> PyResult<(bool, Option<Py<PyAny>>)> {
        let failed = || ErrorCode::Internal.error("internal error in ak-sandbox");
        // It is taken out meanwhile, since the Python code that it calls lets other threads run.
        let mut future = self.future.take().ok_or_else(failed)?;
        let waker = wakeups.waker(number);
        let polled = catch_unwind(AssertUnwindSafe(|| {
            future.as_mut().poll(&mut Context::from_waker(&waker))
        }));
        if let Poll::Ready(value) = polled.map_err(|_| failed())? {
            return Ok((true, Some(value?)));
        }
        self.future.set(future);
        Ok((false, lock(&self.mailbox).awaitable.take()))
    }

    /// Hands over the result of what was awaited.
    fn resume(&self, value: Py<PyAny>) {
        lock(&self.mailbox).answer = Some(Ok(value));
    }

    /// Hands over its exception.
    fn fail(&self, exception: Bound<'_, PyAny>) {
        let error = raised(exception.py(), PyErr::from_value(exception));
        lock(&self.mailbox).answer = Some(Err(error));
    }
}
