//! The end of a call's output so far, for those who read it while the call runs.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};

use super::Stream;

use crate::sync::lock;

const KEPT_BYTES: usize = 1024 * 1024;

/// Both streams, in the order that they came.
#[derive(Debug, Default)]
pub struct LiveOutput(Mutex<Kept>);

#[derive(Debug, Default)]
struct Kept {
    bytes: VecDeque<u8>,
    total: u64,
    /// Whether standard error is in the middle of a line that is meant for the worker.
    is_in_report: bool,
}

impl Kept {
    fn push(&mut self, bytes: &[u8]) {
        let kept = bytes.split_at(bytes.len().saturating_sub(KEPT_BYTES)).1;
        let evicted = (self.bytes.len() + kept.len()).saturating_sub(KEPT_BYTES);
        self.bytes.drain(..evicted);
        self.bytes.extend(kept);
        self.total += bytes.len() as u64;
    }
}

impl LiveOutput {
    fn kept(&self) -> MutexGuard<'_, Kept> {
        lock(&self.0)
    }

    pub(super) fn write(&self, stream: Stream, mut bytes: &[u8]) {
        let mut kept = self.kept();
        if stream != Stream::Stderr {
            return kept.push(bytes);
        }
        loop {
            let sought = if kept.is_in_report { "\n" } else { super::python::REPORT_MARK };
            let Some(at) = memchr::memmem::find(bytes, sought.as_bytes()) else {
                bytes = if kept.is_in_report { b"" } else { bytes };
                break;
            };
            if !kept.is_in_report {
                kept.push(bytes.split_at(at).0);
            }
            kept.is_in_report = !kept.is_in_report;
            bytes = bytes.split_at(at + sought.len()).1;
        }
        kept.push(bytes);
    }

    /// How much has been written in all.
    pub fn size(&self) -> u64 {
        self.kept().total
    }

    /// What is kept from `offset` on, or from the end if that is negative, with where it starts.
    pub fn read(&self, offset: i64) -> (u64, Vec<u8>) {
        let kept = self.kept();
        let first = kept.total - kept.bytes.len() as u64;
        let wanted = offset.try_into().unwrap_or(kept.total.saturating_add_signed(offset));
        let start = wanted.clamp(first, kept.total);
        (start, kept.bytes.range((start - first) as usize..).copied().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_end_is_kept_and_offsets_count_all_of_it() {
        let live = LiveOutput::default();

        live.write(Stream::Stdout, &vec![b'x'; 3 * KEPT_BYTES]);
        live.write(Stream::Stderr, b"end");

        let (start, bytes) = live.read(0);
        assert_eq!((start, bytes.len()), (2 * KEPT_BYTES as u64 + 3, KEPT_BYTES));
        assert_eq!(live.read(-4), (live.size() - 4, b"xend".to_vec()));
    }

    #[test]
    fn the_line_for_the_worker_is_left_out() {
        let live = LiveOutput::default();
        let mark = crate::exec::python::REPORT_MARK;

        live.write(Stream::Stderr, format!("before{mark}{{\"files\"").as_bytes());
        live.write(Stream::Stderr, b": []}\nafter");

        assert_eq!(live.read(0).1, b"beforeafter");
    }
}
