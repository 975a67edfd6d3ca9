//! Makes untrusted text safe to show: bounded, and on one line where it must be.

use std::borrow::Cow;

const MAX_NAME_CHARS: usize = 128;
const MAX_DETAIL_CHARS: usize = 600;

/// Shortens `text` to at most `limit` characters by cutting out its middle.
///
/// The end is kept because that is where builds and tracebacks put the error.
pub fn clip(text: &str, limit: usize) -> Cow<'_, str> {
    let length = text.chars().count();
    if length <= limit {
        return Cow::Borrowed(text);
    }
    let marker = |omitted: usize| format!("\n[... {omitted} characters omitted ...]\n");
    let last = |count: usize| text.chars().skip(length - count);
    let Some(kept) = limit.checked_sub(marker(length).len()) else {
        return Cow::Owned(last(limit).collect());
    };
    let mut clipped: String = text.chars().take(kept / 2).collect();
    clipped.push_str(&marker(length - kept));
    clipped.extend(last(kept - kept / 2));
    Cow::Owned(clipped)
}

/// `text` in quotes, escaped onto one line and clipped to `limit` characters.
pub fn quote(text: &str, limit: usize) -> String {
    format!("{:?}", clip(text, limit))
}

/// A name from a request: bare if it is one plain word, otherwise quoted.
pub fn name(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.:@/".contains(c);
    if !text.is_empty() && text.len() <= MAX_NAME_CHARS && text.chars().all(is_plain) {
        text.to_owned()
    } else {
        quote(text, MAX_NAME_CHARS)
    }
}

/// A message from a backend or a sandbox, flattened onto one bounded line.
pub fn detail(text: &str) -> String {
    clip(text, MAX_DETAIL_CHARS)
        .split(|c: char| c.is_whitespace() || c.is_control())
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join(" ")
}

/// An error and its causes on one line. Client libraries keep the useful part in the causes.
pub fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut line = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    detail(&line)
}
