//! Text as it is in a reply, which is JSON with every script as it was written.

use crate::text;

/// The characters that `text` takes in a reply, escapes included.
pub(super) fn length(text: &str) -> usize {
    let length = |character| match character {
        '"' | '\\' | '\n' | '\r' | '\t' | '\u{8}' | '\u{c}' => 2,
        '\0'..='\u{1f}' => 6,
        _ => 1,
    };
    text.chars().map(length).sum()
}

/// `text` less a terminal's colours and cursor moves, which tell a model nothing and can take most of a reply.
pub fn without_colours(text: &str) -> String {
    text::pattern!(r"\x1b\[[0-9;:?]*[A-Za-z]").replace_all(text, "").into_owned()
}

/// The highest count up to `most` that `fits`, or 0. Past one that does not fit, none does.
pub(crate) fn highest(most: usize, fits: impl Fn(usize) -> bool) -> usize {
    if fits(most) {
        return most;
    }
    let mut fitting = 0;
    let mut too_many = most;
    while too_many - fitting > 1 {
        let middle = fitting.midpoint(too_many);
        *(if fits(middle) { &mut fitting } else { &mut too_many }) = middle;
    }
    fitting
}

/// The start and the end of `text`, in at most `limit` characters of a reply.
pub fn clip(text: &str, limit: usize) -> String {
    text::clip(text, highest(limit, |count| length(&text::clip(text, count)) <= limit)).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn colours_go_and_other_text_stays() {
        assert_eq!(without_colours("\x1b[1;32mok\x1b[0m [0m \x1b"), "ok [0m \x1b");
    }

    #[test]
    fn escapes_count_against_the_limit() {
        for piece in ["a", "é", "\"", "\u{1}", "\n"] {
            let clipped = clip(&piece.repeat(5000), 1000);
            let taken = serde_json::json!(clipped).to_string().chars().count() - 2;

            assert!((980..=1000).contains(&taken), "{piece:?} {taken}");
        }
        assert_eq!(clip("short", 1000), "short");
    }
}
