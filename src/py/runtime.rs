//! Runs Rust futures for Python's event loops, safely across `fork` and interpreter exit.
//!
//! Tokio's threads never take the GIL. What must reach Python goes through one dedicated thread,
//! which an `atexit` hook stops: a thread that enters a finalising interpreter crashes it.

use std::any::Any;
use std::cell::Cell;
use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::sync::{Arc, LazyLock, Mutex, mpsc};
use std::time::Duration;

use futures_util::FutureExt;
use pyo3::prelude::*;
use pyo3_async_runtimes::{TaskLocals, generic};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::{Instrument, Span};

use super::spans::{Collected, Spans};
use crate::error::{Error, ErrorCode, Result};
use crate::exec::KILL_TIMEOUT;
use crate::session::Worker;
use crate::sync::lock;

const MAX_WORKER_THREADS: usize = 4;
/// As a main thread has. An install's futures are deep, and in a debug build they can pass tokio's 2 MiB.
const STACK_BYTES: usize = 8 * 1024 * 1024;
/// How long exit waits for the Python thread, which a logging handler could hold up.
const PYTHON_THREAD_TIMEOUT: Duration = Duration::from_secs(2);

/// How long it waits for the sandboxes of background work to be removed.
const BACKGROUND_TIMEOUT: Duration = Duration::from_secs(20);

/// A value that belongs to the process that made it.
///
/// After a fork the parent's threads are gone and its sockets are shared, so the child neither
/// uses nor drops the parent's value. The lock is only taken with the GIL, which `fork` holds.
pub(super) struct ForkLocal<T>(Mutex<Option<(u32, T)>>);

impl<T> ForkLocal<T> {
    pub(super) const fn empty() -> Self {
        Self(Mutex::new(None))
    }

    pub(super) fn new(value: T) -> Self {
        Self(Mutex::new(Some((std::process::id(), value))))
    }

    pub(super) fn set(&self, value: T) {
        self.with(|slot| *slot = Some((std::process::id(), value)));
    }

    pub(super) fn take(&self) -> Option<T> {
        self.with(|slot| slot.take().map(|(_, value)| value))
    }

    fn with<R>(&self, action: impl FnOnce(&mut Option<(u32, T)>) -> R) -> R {
        let mut slot = lock(&self.0);
        std::mem::forget(slot.take_if(|(owner, _)| *owner != std::process::id()));
        action(&mut slot)
    }
}

impl<T: Clone> ForkLocal<T> {
    pub(super) fn get(&self, _: Python<'_>) -> Option<T> {
        self.with(|slot| slot.as_ref().map(|(_, value)| value.clone()))
    }

    pub(super) fn get_or_make(&self, _: Python<'_>, make: impl FnOnce() -> Result<T>) -> Result<T> {
        self.with(|slot| match slot {
            Some((_, value)) => Ok(value.clone()),
            None => Ok(slot.insert((std::process::id(), make()?)).1.clone()),
        })
    }
}

impl<T> Drop for ForkLocal<T> {
    fn drop(&mut self) {
        self.with(|_| ());
    }
}

enum Job {
    Run(Box<dyn FnOnce() + Send>),
    Stop(mpsc::Sender<()>),
}

/// One process's threads.
struct Threads {
    tokio: tokio::runtime::Runtime,
    python_thread: mpsc::Sender<Job>,
    calls: TaskTracker,
    exiting: CancellationToken,
}

pub(super) static WORKER: ForkLocal<Worker> = ForkLocal::empty();
static THREADS: ForkLocal<&'static Threads> = ForkLocal::empty();
/// Each action that the Python thread has yet to finish holds a clone.
static WAITING: LazyLock<Arc<()>> = LazyLock::new(Arc::default);

thread_local! {
    static PYTHON_THREAD: Cell<Option<&'static mpsc::Sender<Job>>> = const { Cell::new(None) };
}

impl Threads {
    fn start() -> std::io::Result<&'static Self> {
        let (python_thread, jobs) = mpsc::channel();
        std::thread::Builder::new().name("ak-sandbox-py".into()).spawn(move || {
            // Python keeps its state for this thread meanwhile, and need not make one for each job.
            let stopped = Python::try_attach(|py| py.detach(|| serve(jobs)));
            drop(stopped);
        })?;
        let shared: &'static _ = Box::leak(Box::new(python_thread.clone()));
        let cores = std::thread::available_parallelism().map_or(2, usize::from);
        let tokio = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(cores.clamp(2, MAX_WORKER_THREADS))
            .thread_name("ak-sandbox")
            .thread_stack_size(STACK_BYTES)
            .on_thread_start(move || PYTHON_THREAD.set(Some(shared)))
            .enable_all()
            .build()?;
        let calls = TaskTracker::new();
        let exiting = CancellationToken::new();
        Ok(Box::leak(Box::new(Self { tokio, python_thread, calls, exiting })))
    }
}

/// Runs `jobs` until one says to stop, and gives what that one is waiting on.
fn serve(jobs: mpsc::Receiver<Job>) -> Option<mpsc::Sender<()>> {
    for job in jobs {
        match job {
            Job::Run(action) => drop(std::panic::catch_unwind(AssertUnwindSafe(action))),
            Job::Stop(stopped) => return Some(stopped),
        }
    }
    None
}

/// Runs `action` where it may take the GIL: on the Python thread if this is one of tokio's threads.
pub(super) fn on_python_thread(action: impl FnOnce() + Send + 'static) {
    match PYTHON_THREAD.get() {
        // An error means that the interpreter is exiting, and nobody is left to tell.
        Some(python_thread) => {
            let waiting = Arc::clone(&WAITING);
            drop(python_thread.send(Job::Run(Box::new(move || {
                action();
                drop(waiting);
            }))));
        }
        None => action(),
    }
}

/// Runs `action`, which needs no GIL, after what the Python thread has been given. A call's log records thus precede its result.
pub(super) fn after_python_thread(action: impl FnOnce() + Send + 'static) {
    match Arc::strong_count(&WAITING) {
        1 => action(),
        _ => on_python_thread(action),
    }
}

/// Tells a running call to kill its work and return. It also holds the spans of a call that is traced.
#[pyclass(frozen, module = "ak_sandbox._native")]
#[derive(Clone)]
pub(super) struct Cancellation(CancellationToken, Option<Spans>);

impl Cancellation {
    pub(super) fn token(&self) -> CancellationToken {
        self.0.clone()
    }

    pub(super) fn is_traced(&self) -> bool {
        self.1.is_some()
    }

    /// Starts `work` on tokio as a task of its own, so that its clean-up finishes even if nobody waits for that.
    /// Dropping what this gives cancels the call.
    pub(super) fn spawn<T, F>(
        &self,
        py: Python<'_>,
        work: F,
    ) -> Result<impl Future<Output = Result<T>> + Send + use<T, F>>
    where
        F: Future<Output = Result<T>> + Send + 'static,
        T: Send + 'static,
    {
        let threads = threads(py)?;
        let cancel = self.token();
        let span = self.1.as_ref().map_or_else(Span::none, Spans::root);
        let mut work = Box::pin(AssertUnwindSafe(work.instrument(span)).catch_unwind());
        let supervised = async move {
            let outcome = tokio::select! {
                outcome = &mut work => outcome,
                () = threads.exiting.cancelled() => {
                    cancel.cancel();
                    work.await
                }
            };
            outcome
                .unwrap_or_else(|_| Err(ErrorCode::Internal.error("internal error in ak-sandbox")))
        };
        let task = threads.calls.spawn_on(supervised, threads.tokio.handle());
        let abandoned = self.token().drop_guard();
        Ok(async move {
            let outcome = task.await.unwrap_or(Err(Error::Cancelled));
            abandoned.disarm();
            outcome
        })
    }

    /// The same, from a future that a Python thread polls.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        Python::attach(|py| self.spawn(py, work))?.await
    }
}

#[pymethods]
impl Cancellation {
    #[new]
    #[pyo3(signature = (is_traced=false))]
    pub(super) fn new(is_traced: bool) -> Self {
        Self(CancellationToken::new(), is_traced.then(Spans::default))
    }

    /// The call's spans so far, parents first.
    fn take_spans(&self) -> Pythonized<Vec<Collected>> {
        Pythonized(self.1.as_ref().map(Spans::take).unwrap_or_default())
    }

    /// Asks the call to stop. Its future ends once it has cleaned up.
    fn cancel(&self) {
        self.0.cancel();
    }
}

/// A future of the running event loop.
pub(super) type Awaitable<'py> = PyResult<Bound<'py, PyAny>>;

/// A result that goes to Python as plain dicts and lists.
pub(super) struct Pythonized<T>(pub T);

impl<'py, T: serde::Serialize> IntoPyObject<'py> for Pythonized<T> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        Ok(pythonize::pythonize(py, &self.0)?)
    }
}

/// Runs `work`, which must not block, on this thread in tokio's context. `None` if tokio is not running.
pub(super) fn inline<T>(py: Python<'_>, work: impl FnOnce() -> Option<T>) -> Option<T> {
    let _inside = THREADS.get(py).filter(|threads| !threads.exiting.is_cancelled())?.tokio.enter();
    work()
}

/// This process's threads, which are started if need be.
fn threads(py: Python<'_>) -> Result<&'static Threads> {
    let start = || {
        Threads::start()
            .map_err(|error| ErrorCode::Internal.error(format!("could not start threads: {error}")))
    };
    let threads = THREADS.get_or_make(py, start)?;
    match threads.exiting.is_cancelled() {
        true => Err(ErrorCode::Internal.error("the interpreter is exiting")),
        false => Ok(threads),
    }
}

/// Runs `work`, which may spawn tasks and must not block, on this thread.
pub(super) fn in_runtime(py: Python<'_>, work: impl FnOnce()) -> Result<()> {
    let _inside = threads(py)?.tokio.enter();
    work();
    Ok(())
}

/// Starts `call` on tokio, and gives a future of the running event loop for its result.
pub(super) fn awaitable<'py, T, F>(
    py: Python<'py>,
    cancellation: &Cancellation,
    call: impl FnOnce(CancellationToken) -> F,
) -> Awaitable<'py>
where
    F: Future<Output = Result<T>> + Send + 'static,
    T: for<'a> IntoPyObject<'a> + Send + 'static,
{
    let locals = TaskLocals::with_running_loop(py)?.copy_context(py)?;
    let _inside = threads(py)?.tokio.enter();
    let outcome = cancellation.spawn(py, call(cancellation.token()))?;
    generic::future_into_py_with_locals::<Bridge, _, _>(py, locals, async move {
        Ok(Delivery(outcome.await))
    })
}

/// A call's outcome, which becomes a Python value or exception only once it is on the Python thread.
struct Delivery<T>(Result<T>);

impl<'py, T: IntoPyObject<'py>> IntoPyObject<'py> for Delivery<T> {
    type Target = T::Target;
    type Output = T::Output;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        self.0?.into_pyobject(py).map_err(Into::into)
    }
}

/// Kills the work in flight and stops calling into Python. Runs at interpreter exit.
#[pyfunction]
pub(super) fn shut_down(py: Python<'_>) {
    let Some(threads) = THREADS.get(py).filter(|threads| !threads.exiting.is_cancelled()) else {
        return;
    };
    let worker = WORKER.get(py).unwrap_or_default();
    py.detach(|| {
        threads.exiting.cancel();
        threads.calls.close();
        let timeout = KILL_TIMEOUT + Duration::from_secs(1);
        threads.tokio.block_on(async {
            let calls = tokio::time::timeout(timeout, threads.calls.wait());
            let _ =
                tokio::join!(calls, tokio::time::timeout(BACKGROUND_TIMEOUT, worker.shut_down()));
        });
        let (stopped, wait) = mpsc::channel();
        drop(threads.python_thread.send(Job::Stop(stopped)));
        let _ = wait.recv_timeout(PYTHON_THREAD_TIMEOUT);
    });
}

/// Plugs the threads above into pyo3-async-runtimes.
struct Bridge;

struct Panicked(tokio::task::JoinError);

impl generic::JoinError for Panicked {
    fn is_panic(&self) -> bool {
        self.0.is_panic()
    }

    fn into_panic(self) -> Box<dyn Any + Send> {
        self.0.into_panic()
    }
}

impl generic::Runtime for Bridge {
    type JoinError = Panicked;
    type JoinHandle = futures_util::future::BoxFuture<'static, Result<(), Panicked>>;

    fn spawn<F: Future<Output = ()> + Send + 'static>(future: F) -> Self::JoinHandle {
        tokio::spawn(future).map(|joined| joined.map_err(Panicked)).boxed()
    }

    /// The library uses this only to hand a result to Python, and does not wait for it.
    fn spawn_blocking<F: FnOnce() + Send + 'static>(deliver: F) -> Self::JoinHandle {
        on_python_thread(deliver);
        std::future::ready(Ok(())).boxed()
    }
}

/// Calls carry no loop: the queue worker makes a new one for each message.
impl generic::ContextExt for Bridge {
    fn scope<F, R>(_: TaskLocals, future: F) -> Pin<Box<dyn Future<Output = R> + Send>>
    where
        F: Future<Output = R> + Send + 'static,
    {
        Box::pin(future)
    }

    fn get_task_locals() -> Option<TaskLocals> {
        None
    }
}
