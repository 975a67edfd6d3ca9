//! Collects a process's output in bounded memory.

use std::collections::VecDeque;
use std::sync::Weak;

use super::LiveOutput;
use crate::error::{Error, Result};
use crate::notice::{Code, Notice};

/// What a transfer's helper may say about its failure.
const DIAGNOSTIC_BYTES: usize = 4096;

/// One of a process's two output streams.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

/// Both streams of one process.
#[derive(Debug)]
pub struct Output {
    stdout: Capture,
    stderr: Capture,
    /// Set for a file, which is whole or an error.
    overflow: Option<Error>,
    live: Weak<LiveOutput>,
}

impl Output {
    /// Keeps the head and the tail of each stream, `cap` bytes together.
    pub fn capped(cap: usize) -> Self {
        let capture = || Capture::new(cap / 2, cap - cap / 2);
        Self { stdout: capture(), stderr: capture(), overflow: None, live: Weak::new() }
    }

    /// The same, which also writes to `live` for as long as anyone holds that.
    pub fn shown_in(self, live: Weak<LiveOutput>) -> Self {
        Self { live, ..self }
    }

    /// Keeps all of standard output, and fails with `overflow` past `cap` bytes.
    pub fn whole(cap: usize, overflow: Error) -> Self {
        Self {
            stdout: Capture::new(cap, 0),
            stderr: Capture::new(0, DIAGNOSTIC_BYTES),
            overflow: Some(overflow),
            live: Weak::new(),
        }
    }

    /// Adds `bytes` to `stream`.
    pub fn write(&mut self, stream: Stream, bytes: &[u8]) -> Result<()> {
        if let Some(live) = self.live.upgrade() {
            live.write(stream, bytes);
        }
        match stream {
            Stream::Stdout => self.stdout.push(bytes),
            Stream::Stderr => self.stderr.push(bytes),
        }
        match &self.overflow {
            Some(overflow) if self.stdout.dropped > 0 => Err(overflow.clone()),
            _ => Ok(()),
        }
    }

    /// What was kept of `stream`. Invalid bytes are replaced; a file's content is not text.
    pub fn text(&mut self, stream: Stream) -> String {
        match stream {
            Stream::Stdout if self.overflow.is_some() => String::new(),
            Stream::Stdout => self.stdout.text(),
            Stream::Stderr => self.stderr.text(),
        }
    }

    /// The file that [`Output::whole`] collected.
    pub fn into_file(self) -> Vec<u8> {
        self.stdout.head
    }

    /// Says what was cut, if anything was.
    pub fn notice(&self) -> Option<Notice> {
        let cut: Vec<_> = [("stdout", &self.stdout), ("stderr", &self.stderr)]
            .into_iter()
            .filter(|(_, capture)| capture.dropped > 0)
            .map(|(name, capture)| format!("{} bytes of {name}", capture.dropped))
            .collect();
        (!cut.is_empty()).then(|| {
            Code::OutputTruncated.saying(format!(
                "output truncated: {} omitted from the middle (max_output_bytes); \
                 redirect it to a file to keep all of it",
                cut.join(" and ")
            ))
        })
    }
}

#[derive(Debug)]
struct Capture {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    head_cap: usize,
    tail_cap: usize,
    dropped: u64,
}

impl Capture {
    fn new(head_cap: usize, tail_cap: usize) -> Self {
        Self { head: Vec::new(), tail: VecDeque::new(), head_cap, tail_cap, dropped: 0 }
    }

    fn push(&mut self, bytes: &[u8]) {
        let (head, rest) = bytes.split_at(bytes.len().min(self.head_cap - self.head.len()));
        self.head.extend_from_slice(head);
        let (skipped, tail) = rest.split_at(rest.len().saturating_sub(self.tail_cap));
        let evicted = (self.tail.len() + tail.len()).saturating_sub(self.tail_cap);
        self.tail.drain(..evicted);
        self.tail.extend(tail);
        self.dropped += (skipped.len() + evicted) as u64;
    }

    fn text(&mut self) -> String {
        let tail = &*self.tail.make_contiguous();
        let bytes = if self.dropped == 0 {
            [&self.head, tail].concat()
        } else {
            let marker = format!("\n[... {} bytes omitted ...]\n", self.dropped);
            [without_cut_end(&self.head), marker.as_bytes(), without_cut_start(tail)].concat()
        };
        String::from_utf8(bytes)
            .unwrap_or_else(|invalid| String::from_utf8_lossy(invalid.as_bytes()).into_owned())
    }
}

/// Drops the part of a character that the cap left at the end.
fn without_cut_end(bytes: &[u8]) -> &[u8] {
    let partial = bytes.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
    bytes.split_at(bytes.len() - partial).0
}

/// Drops the part of a character that the cap left at the start.
fn without_cut_start(bytes: &[u8]) -> &[u8] {
    let partial = bytes.iter().take(3).take_while(|byte| *byte & 0xC0 == 0x80).count();
    bytes.split_at(partial).1
}
