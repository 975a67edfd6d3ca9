//! Tells a model why its text did not match, so that its next try can.

use memchr::memmem;

use super::lines_at;
use crate::text::{self, pattern};

const MAX_LISTED: usize = 10;
const MAX_QUOTED_CHARS: usize = 600;
/// A start of `old` that is shorter than this is found by chance.
const MIN_SHARED_BYTES: usize = 8;

/// Such as "lines 3, 8".
pub(super) fn lines(mut numbers: Vec<usize>) -> String {
    numbers.dedup();
    let listed = Vec::from_iter(numbers.iter().take(MAX_LISTED).map(usize::to_string)).join(", ");
    match numbers.len() {
        1 => format!("line {listed}"),
        0..=MAX_LISTED => format!("lines {listed}"),
        _ => format!("lines {listed} and more"),
    }
}

/// The whole lines that `plain[from..to]` is in, as a JSON string, which shows tabs and line ends.
fn quote(plain: &[u8], from: usize, to: usize) -> String {
    let start = memchr::memrchr(b'\n', plain.split_at(from).0).map_or(0, |end| end + 1);
    let end = memchr::memchr(b'\n', plain.split_at(to).1).map_or(plain.len(), |end| to + end);
    let part = String::from_utf8_lossy(plain.get(start..end).unwrap_or_default());
    serde_json::json!(text::clip(&part, MAX_QUOTED_CHARS)).to_string()
}

/// Where `old` is, if white space is left out of both.
fn apart_from_white_space(plain: &[u8], old: &[u8]) -> Option<(usize, usize)> {
    let is_seen = |byte: &&u8| !byte.is_ascii_whitespace();
    let [dense, sought] =
        [plain, old].map(|bytes| Vec::from_iter(bytes.iter().filter(is_seen).copied()));
    let first = memmem::find(&dense, &sought)?;
    let place =
        |count| Some(plain.iter().enumerate().filter(|(_, byte)| is_seen(byte)).nth(count)?.0);
    Some((place(first)?, place((first + sought.len()).checked_sub(1)?)?))
        .filter(|(from, to)| from <= to)
}

/// Where the file stops matching the longest start of `old` that it has.
fn end_of_longest_start(plain: &[u8], old: &[u8]) -> Option<usize> {
    let find = |count: usize| memmem::find(plain, old.split_at(count).0);
    let count = crate::reply::highest(old.len(), |count| find(count).is_some());
    let is_telling = old.split_at(count).0.trim_ascii().len() >= MIN_SHARED_BYTES;
    find(count).filter(|_| is_telling).map(|at| at + count)
}

pub(super) fn for_no_match(plain: &[u8], old: &[u8], new: &[u8]) -> String {
    let line = |at| lines(lines_at(plain, [at]));
    if let Some((from, to)) = apart_from_white_space(plain, old) {
        let found = quote(plain, from, to);
        format!(
            "it differs only in white space, so copy that: on {} the file has {found}",
            line(from)
        )
    } else if let Some(at) =
        memmem::find(plain, new).filter(|_| new.trim_ascii().len() >= MIN_SHARED_BYTES)
    {
        format!("new is already on {}, so the edit may have been made", line(at))
    } else if let Some(at) = end_of_longest_start(plain, old) {
        format!("it matches as far as {}, where the file has {}", line(at), quote(plain, at, at))
    } else if pattern!(r"\A( *\d+[\t:|].*\n?)+\z").is_match(&String::from_utf8_lossy(old)) {
        "leave out the line numbers, which are not in the file".into()
    } else {
        "read the file again, and copy the text exactly".into()
    }
}
