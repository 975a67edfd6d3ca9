//! The worker's one budget of memory for installs, and the way that an install draws on it.
//!
//! Pages and files wait on disk. Memory is taken only while one is read, and for the little that an
//! install remembers.

use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use super::refusal::Refusal;

use crate::sync::lock;

const MEBIBYTE: u64 = 1024 * 1024;
/// Work that costs more waits in a queue of its own, so that it never holds up ordinary work.
const MAX_SMALL_COST: u64 = 32 * MEBIBYTE;
const SMALL_POOL: u64 = 192 * MEBIBYTE;
const LARGE_POOL: u64 = 256 * MEBIBYTE;
const REMEMBERED_POOL: u64 = 64 * MEBIBYTE;
/// What an install may remember without drawing on the pool, so that others cannot starve it.
const FREE_REMEMBERED: u64 = 4 * MEBIBYTE;
const MAX_REMEMBERED: u64 = 36 * MEBIBYTE;
/// How many files one install may be hashing, unpacking or searching at once.
const STREAMS: usize = 4;

/// The memory that all of a worker's installs share. A permit is a byte.
pub struct Budget {
    small: Arc<Semaphore>,
    large: Arc<Semaphore>,
    remembered: Arc<Semaphore>,
}

impl Default for Budget {
    fn default() -> Self {
        let pool = |bytes| Arc::new(Semaphore::new(bytes as usize));
        Self { small: pool(SMALL_POOL), large: pool(LARGE_POOL), remembered: pool(REMEMBERED_POOL) }
    }
}

/// Runs one install's blocking work, off the async threads.
pub struct Work {
    budget: Arc<Budget>,
    /// One at a time, so that an install takes at most one core and one place in a pool's queue.
    reading: Arc<Semaphore>,
    streaming: Arc<Semaphore>,
    /// Cancelled when the install ends, which stops its readers.
    pub ended: CancellationToken,
}

impl Work {
    pub fn new(budget: Arc<Budget>) -> Self {
        let reading = Arc::new(Semaphore::new(1));
        let streaming = Arc::new(Semaphore::new(STREAMS));
        Self { budget, reading, streaming, ended: CancellationToken::new() }
    }

    /// What runs work at the same time as this does, from the same budget.
    pub fn beside(&self) -> Self {
        Self::new(Arc::clone(&self.budget))
    }

    /// Runs `work`, which takes up to `cost` bytes of memory, once the budget has them.
    pub async fn read<T: Send + 'static>(
        &self,
        cost: u64,
        work: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let slot = Arc::clone(&self.reading).acquire_owned().await;
        let is_large = cost > MAX_SMALL_COST;
        let pool = if is_large { &self.budget.large } else { &self.budget.small };
        let memory = Arc::clone(pool).acquire_many_owned(cost.min(LARGE_POOL) as u32).await;
        blocking((slot, memory), move || {
            let done = work();
            if is_large {
                release_free_memory();
            }
            done
        })
        .await
    }

    /// Runs `work`, which holds only a buffer in memory.
    pub async fn stream<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        blocking(Arc::clone(&self.streaming).acquire_owned().await, work).await
    }

    /// An allowance with nothing spent.
    pub fn allowance(&self) -> Arc<Allowance> {
        Arc::new(Allowance { pool: Arc::clone(&self.budget.remembered), spent: Mutex::default() })
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        self.ended.cancel();
    }
}

/// The permits go with the work, which runs on even if its caller is dropped.
async fn blocking<T: Send + 'static>(
    permits: impl Send + 'static,
    work: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Refusal> {
    let task = tokio::task::spawn_blocking(move || {
        let _permits = permits;
        work()
    });
    task.await.unwrap_or_else(|_| Err(Refusal::failure("its metadata cannot be read")))
}

/// glibc keeps what a thread has freed for that thread, so pages read in turn would add up past the budget.
#[allow(unsafe_code)]
fn release_free_memory() {
    // SAFETY: it takes no pointer, and may be called from any thread.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Counts what an install remembers. Dropping it gives that back to the budget.
pub struct Allowance {
    pool: Arc<Semaphore>,
    spent: Mutex<(u64, Vec<OwnedSemaphorePermit>)>,
}

impl Allowance {
    pub fn charge(&self, bytes: usize) -> Result<(), Refusal> {
        let (spent, mebibytes) = &mut *lock(&self.spent);
        *spent += bytes as u64;
        if *spent > MAX_REMEMBERED {
            return Err(Refusal::Limit("the install's dependencies are over the limit of 36 MiB of memory; install fewer packages at once".into()));
        }
        while *spent > FREE_REMEMBERED + MEBIBYTE * mebibytes.len() as u64 {
            mebibytes.push(
                Arc::clone(&self.pool).try_acquire_many_owned(MEBIBYTE as u32).map_err(|_| {
                    Refusal::Limit(
                        "the worker is busy with other very large installs; try again later".into(),
                    )
                })?,
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn small_work_goes_ahead_while_large_work_waits() {
        let budget = Arc::new(Budget::default());
        let _held = budget.large.acquire_many(LARGE_POOL as u32).await.unwrap();
        let greedy = Work::new(Arc::clone(&budget));
        let modest = Work::new(Arc::clone(&budget));
        let mut waiting = Box::pin(greedy.read(u64::MAX, || Ok(())));
        assert!((&mut waiting).now_or_never().is_none());

        assert_eq!(modest.read(MAX_SMALL_COST, || Ok(7)).await, Ok(7));
        assert!(waiting.now_or_never().is_none());
    }

    #[test]
    fn others_cannot_take_an_installs_first_megabytes_and_give_theirs_back() {
        let work = Work::new(Arc::default());
        let greedy = [work.allowance(), work.allowance()];
        greedy.iter().for_each(|allowance| allowance.charge(MAX_REMEMBERED as usize).unwrap());
        let modest = work.allowance();

        assert!(modest.charge(FREE_REMEMBERED as usize).is_ok() && modest.charge(1).is_err());
        drop(greedy);
        assert!(modest.charge(1).is_ok());
    }
}
