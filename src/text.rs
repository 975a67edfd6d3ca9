//! Makes untrusted text safe to show: bounded, and on one line where it must be.

use std::borrow::Cow;

/// A regular expression that is compiled on its first use.
macro_rules! pattern {
    ($pattern:expr) => {{
        // Clippy checks literal patterns, and the tests use every one.
        #[allow(clippy::unwrap_used)]
        static REGEX: std::sync::LazyLock<regex::Regex> =
            std::sync::LazyLock::new(|| regex::Regex::new($pattern).unwrap());
        &*REGEX
    }};
}
pub(crate) use pattern;

/// `a`, `a and b`, or `a, b and c`.
pub fn list<'a>(items: impl IntoIterator<Item = &'a str>) -> String {
    match Vec::from_iter(items).as_slice() {
        [first @ .., last] if !first.is_empty() => format!("{} and {last}", first.join(", ")),
        items => items.concat(),
    }
}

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
    if text.len() <= MAX_NAME_CHARS && pattern!(r"^[A-Za-z0-9_.:@/-]+$").is_match(text) {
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
