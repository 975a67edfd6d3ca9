//! A part of the output of work that may still be running. Offsets count its bytes from its start.

use serde::{Deserialize, Serialize};

use super::text::{highest, length};

/// The most bytes that one character takes.
const MAX_CHAR_BYTES: usize = 4;
const MAX_PAGE_BYTES: usize = 1024 * 1024;

/// Which part of the output a reader wants.
#[derive(Debug, Clone, Copy, Deserialize)]
pub struct Window {
    /// Where it starts, from the end if negative. With none it is what has come since `seen`, or the end of that.
    pub offset: Option<i64>,
    /// How far the reader has got.
    pub seen: u64,
    /// The most characters that it takes in a reply.
    pub limit: usize,
}

/// What a reader is shown.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Page {
    /// The text.
    pub output: String,
    /// Where the next page starts.
    pub next_offset: u64,
    /// How many bytes lie between where the reader asked to start and `output`.
    pub skipped: u64,
    /// How many there are after `output`.
    pub remaining: u64,
}

/// Some unbroken output.
pub struct Excerpt<'a> {
    /// Where it starts.
    pub start: u64,
    /// Its bytes.
    pub bytes: &'a [u8],
    /// How much has been written in all.
    pub total: u64,
    /// Whether no more can come.
    pub has_ended: bool,
}

fn is_continuation(byte: &u8) -> bool {
    byte & 0xC0 == 0x80
}

/// Without the start of a character whose other bytes come later.
fn whole_characters(bytes: &[u8]) -> &[u8] {
    let last = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_cut = std::str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
    bytes.split_at(bytes.len() - if is_cut { last.len() } else { 0 }).0
}

impl Window {
    /// The most bytes that its page can have.
    pub fn max_bytes(&self) -> usize {
        self.limit.saturating_mul(MAX_CHAR_BYTES).clamp(MAX_CHAR_BYTES, MAX_PAGE_BYTES)
    }

    /// Where the bytes that its page is made of start, from the end if negative.
    pub fn first_byte(&self) -> i64 {
        let tail = -(self.max_bytes() as i64);
        self.offset.map_or(tail, |offset| offset.max(tail))
    }

    /// The size past which there is news for the reader. One that wants the end waits for that.
    pub fn news_beyond(&self) -> Option<u64> {
        self.offset.map_or(Some(self.seen), |offset| offset.try_into().ok())
    }

    /// As much of `excerpt` as is wanted and fits.
    pub fn page(&self, excerpt: &Excerpt<'_>) -> Page {
        let Excerpt { start, bytes, total, has_ended } = *excerpt;
        let wanted = match self.offset {
            None => self.seen,
            Some(offset) => offset.try_into().unwrap_or(total.saturating_add_signed(offset)),
        }
        .min(total);
        let before = usize::try_from(wanted.saturating_sub(start)).unwrap_or(usize::MAX);
        let rest = bytes.get(before..).unwrap_or_default();
        let rest_start = start.max(wanted);
        let is_all = has_ended && rest_start.saturating_add(rest.len() as u64) >= total;
        let rest = if is_all { rest } else { whole_characters(rest) };
        let fits = |part: &[u8]| length(&String::from_utf8_lossy(part)) <= self.limit.max(6);
        let (mut dropped, shown) = match self.offset {
            Some(0..) => {
                let head = |count: usize| match rest.split_at(count) {
                    (head, [next, ..]) if is_continuation(next) => whole_characters(head),
                    (head, _) => head,
                };
                (0, head(highest(rest.len(), |count| fits(head(count)))))
            }
            _ => {
                let tail = |count: usize| rest.split_at(rest.len() - count).1;
                let shown = tail(highest(rest.len(), |count| fits(tail(count))));
                (rest.len() - shown.len(), shown)
            }
        };
        let is_cut = dropped > 0 || rest_start > wanted || self.offset.is_some_and(|at| at != 0);
        let partial =
            shown.iter().take(MAX_CHAR_BYTES - 1).take_while(|byte| is_continuation(byte));
        let partial = if is_cut { partial.count() } else { 0 };
        let shown = shown.split_at(partial).1;
        dropped += partial;
        let shown_start = rest_start.saturating_add(dropped as u64);
        let next_offset = shown_start.saturating_add(shown.len() as u64);
        Page {
            output: String::from_utf8_lossy(shown).into_owned(),
            next_offset,
            skipped: shown_start - wanted,
            remaining: total.saturating_sub(next_offset),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(bytes: &[u8], start: u64, offset: Option<i64>, seen: u64, limit: usize) -> Page {
        let total = start + bytes.len() as u64;
        Window { offset, seen, limit }.page(&Excerpt { start, bytes, total, has_ended: false })
    }

    #[test]
    fn pages_read_by_offset_add_up_to_the_output() {
        let output = "naïve \"日本語\" 🎉\n".repeat(40);
        let (mut read, mut offset) = (String::new(), 0);

        while offset < output.len() as i64 {
            let next = page(output.as_bytes(), 0, Some(offset), 0, 7);
            assert!(length(&next.output) <= 7 && next.skipped == 0, "{next:?}");
            read += &next.output;
            offset = next.next_offset as i64;
        }

        assert_eq!(read, output);
    }

    #[test]
    fn with_no_offset_a_reader_gets_what_is_new_or_the_end_of_that() {
        let expected = |output: &str, skipped| Page {
            output: output.into(),
            next_offset: 20,
            skipped,
            remaining: 0,
        };

        assert_eq!(page(b"0123456789abcdefghij", 0, None, 15, 10), expected("fghij", 0));
        assert_eq!(page(b"0123456789abcdefghij", 0, None, 2, 10), expected("abcdefghij", 8));
        assert_eq!(page(b"0123456789abcdefghij", 0, Some(-3), 0, 10), expected("hij", 0));
        assert_eq!(page(b"0123456789abcdefghij", 0, Some(99), 0, 10), expected("", 0));
    }

    #[test]
    fn output_that_is_no_longer_kept_counts_as_skipped() {
        let found = page(b"kept", 1000, Some(10), 0, 100);

        assert_eq!((found.output.as_str(), found.skipped, found.next_offset), ("kept", 990, 1004));
    }

    #[test]
    fn half_a_character_waits_for_the_rest_unless_none_can_come() {
        let window = Window { offset: None, seen: 0, limit: 100 };
        let excerpt = |has_ended| Excerpt { start: 0, bytes: b"ok\xe6\x97", total: 4, has_ended };

        assert_eq!(window.page(&excerpt(false)).next_offset, 2);
        assert_eq!(window.page(&excerpt(true)).output, "ok\u{fffd}");
    }

    #[test]
    fn the_smallest_page_passes_half_a_character_that_never_ends() {
        let found = page(b"\xc3\x03", 0, Some(0), 0, 6);

        assert_eq!((found.output.as_str(), found.next_offset), ("\u{fffd}", 1));
    }
}
