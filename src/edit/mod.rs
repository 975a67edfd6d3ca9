//! Replaces exact text in a file. All else in the file stays as it is, byte for byte.

mod hint;

use memchr::memmem;

use crate::error::{Error, ErrorCode, Result};
use crate::text;

/// The most bytes in a file, before and after.
const MAX_BYTES: usize = 64 * 1024 * 1024;
const MAX_MATCHES: usize = 100_000;

/// One change of one file.
pub struct Edit<'a> {
    /// The file, as errors name it.
    pub path: &'a str,
    /// The text that goes. Any of its line ends matches `\n` or `\r\n`.
    pub old: &'a str,
    /// The text that takes its place, and gets the file's line ends.
    pub new: &'a str,
    /// Whether there may be several matches.
    pub replace_all: bool,
}

/// A file that has been changed.
#[derive(Debug)]
pub struct Edited {
    /// Its bytes.
    pub content: Vec<u8>,
    /// The line on which each match began.
    pub lines: Vec<usize>,
}

fn with_line_feeds(bytes: &[u8]) -> Vec<u8> {
    let mut plain = Vec::with_capacity(bytes.len());
    let mut from = 0;
    for at in memmem::find_iter(bytes, b"\r\n").chain([bytes.len()]) {
        plain.extend(bytes.get(from..at).unwrap_or_default());
        from = at + 1;
    }
    plain
}

/// The line of each of `offsets`, which ascend.
fn lines_at(plain: &[u8], offsets: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let (mut line, mut from) = (1, 0);
    Vec::from_iter(offsets.into_iter().map(|at| {
        line += memchr::memchr_iter(b'\n', plain.get(from..at).unwrap_or_default()).count();
        from = at;
        line
    }))
}

/// The bytes that stand for the first `count` of `with_line_feeds(original)`, and the rest.
fn split_original(original: &[u8], count: usize) -> (&[u8], &[u8]) {
    let mut end = count;
    let mut from = 0;
    // Only what is passed is searched, so that many matches do not each search the whole file.
    while let Some(found) =
        original.get(from..original.len().min(end + 1)).and_then(|part| memmem::find(part, b"\r\n"))
    {
        from += found + 2;
        end += 1;
    }
    original.split_at(end.min(original.len()))
}

fn shared_length<'a>(
    one: impl Iterator<Item = &'a u8>,
    other: impl Iterator<Item = &'a u8>,
) -> usize {
    one.zip(other).take_while(|(one, other)| one == other).count()
}

impl Edit<'_> {
    /// Gives `content` with the change made, or an error that says how to ask again.
    pub fn apply(&self, content: &[u8]) -> Result<Edited> {
        let [plain, old, new] =
            [content, self.old.as_bytes(), self.new.as_bytes()].map(with_line_feeds);
        self.check(content, &old, &new)?;
        let matches = self.matches(&plain, &old, &new)?;
        if content.len() + matches.len().saturating_mul(new.len().saturating_sub(old.len()))
            > MAX_BYTES
        {
            return Err(self.too_large());
        }
        // What both texts begin and end with is not rewritten, so its line ends stay even where a file mixes them.
        let prefix = shared_length(old.iter(), new.iter());
        let (old, new) = (old.split_at(prefix).1, new.split_at(prefix).1);
        let suffix = shared_length(old.iter().rev(), new.iter().rev());
        let (removed, added) = (old.len() - suffix, new.split_at(new.len() - suffix).0);
        let added_lines = Vec::from_iter(added.split(|byte| *byte == b'\n'));
        let mut ends = memchr::memchr_iter(b'\n', content).peekable();
        let mut last_end = None;
        let (mut edited, mut rest, mut passed) = (Vec::new(), content, 0);
        for at in &matches {
            let (kept, changed) = split_original(rest, at + prefix - passed);
            let here = content.len() - changed.len();
            while let Some(end) = ends.next_if(|end| *end < here) {
                last_end = Some(end);
            }
            let own_end = ends.peek().copied().or(last_end);
            let is_crlf = own_end.and_then(|end| content.get(end.checked_sub(1)?)) == Some(&b'\r');
            edited.extend(kept);
            edited.extend(added_lines.join(if is_crlf { &b"\r\n"[..] } else { b"\n" }));
            rest = split_original(changed, removed).1;
            passed = at + prefix + removed;
        }
        edited.extend(rest);
        Ok(Edited { content: edited, lines: lines_at(&plain, matches) })
    }

    fn refusal(&self, why: &str, hint: &str) -> Error {
        ErrorCode::BadRequest
            .error(format!("'{}' was not changed: {why}", text::name(self.path)))
            .with_hint(hint)
    }

    fn too_large(&self) -> Error {
        self.refusal(&format!("an edit is limited to files of {MAX_BYTES} bytes"), BY_PROGRAM)
    }

    fn check(&self, content: &[u8], old: &[u8], new: &[u8]) -> Result<()> {
        if content.len() > MAX_BYTES {
            Err(self.too_large())
        } else if old.is_empty() {
            Err(self.refusal(
                "old is empty",
                "give the text to replace, or use write_sandbox_file for a whole file",
            ))
        } else if old == new {
            Err(self.refusal("old and new are the same", "give the changed text as new"))
        } else if content.contains(&0) {
            Err(self.refusal("it has NUL bytes, so it is binary or UTF-16", BY_PROGRAM))
        } else if !(old.is_ascii() && new.is_ascii()) && std::str::from_utf8(content).is_err() {
            Err(self
                .refusal("it is not UTF-8, so only ASCII text can be matched or added", BY_PROGRAM))
        } else {
            Ok(())
        }
    }

    fn matches(&self, plain: &[u8], old: &[u8], new: &[u8]) -> Result<Vec<usize>> {
        let mut matches = Vec::from_iter(memmem::find_iter(plain, old).take(MAX_MATCHES + 1));
        if let ([only], false) = (&matches[..], self.replace_all) {
            // A match that overlaps the first is as likely to be the one that is meant.
            let next = only + 1;
            matches.extend(memmem::find(plain.split_at(next).1, old).map(|at| next + at));
        }
        // In Shift JIS, Big5 and GB 18030, a character's later bytes may be those of ASCII.
        let may_be_inside = |at: &usize| {
            matches!(
                plain.get(at.saturating_sub(1)..=*at),
                Some([0x80..=0xff, b'0'..=b'9' | b'@'..=b'~'])
            )
        };
        if let Some(at) = matches.iter().copied().find(may_be_inside)
            && std::str::from_utf8(plain).is_err()
        {
            let line = hint::lines(lines_at(plain, [at]));
            return Err(self.refusal(
                &format!("it is not UTF-8, and the match on {line} may begin inside a character"),
                BY_PROGRAM,
            ));
        }
        match matches.len() {
            0 => Err(self.refusal("old was not found", &hint::for_no_match(plain, old, new))),
            count if count > MAX_MATCHES => Err(self
                .refusal(&format!("old occurs more than {MAX_MATCHES} times"), BY_PROGRAM)),
            count if count > 1 && !self.replace_all => Err(self.refusal(
                &format!("old occurs {count} times, on {}", hint::lines(lines_at(plain, matches))),
                "add neighbouring lines to old and new so that one place matches, or set replace_all",
            )),
            _ => Ok(matches),
        }
    }
}

const BY_PROGRAM: &str = "change it with a command or with code";

#[cfg(test)]
mod tests {
    use super::*;

    fn edit(content: &[u8], old: &str, new: &str, replace_all: bool) -> Result<Edited> {
        Edit { path: "a.py", old, new, replace_all }.apply(content)
    }

    fn refusal(content: &[u8], old: &str, new: &str) -> String {
        edit(content, old, new, false).unwrap_err().to_string()
    }

    #[test]
    fn all_but_the_change_stays_byte_for_byte() {
        let cases: [(&[u8], &str, &str, &[u8]); 9] = [
            (b"a\nb\nc", "b", "x\ny", b"a\nx\ny\nc"),
            (b"a\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", b"x\r\ny\r\nz\r\nc\r\n"),
            (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
            (b"a\nb\n", "a\r\nb", "x\r\ny", b"x\ny\n"),
            (b"a\r\nb\nc\r\n", "a\nb\nc\n", "a\nB\nc\n", b"a\r\nB\nc\r\n"),
            (b"a\r\nb\r\nc\r\n", "b\n", "", b"a\r\nc\r\n"),
            (b"a\r\nb\r\n", "\nb", "", b"a\r\n"),
            (b"\xef\xbb\xbfa\rb", "a", "\u{e9}", b"\xef\xbb\xbf\xc3\xa9\rb"),
            (b"caf\xe9 = 1\n", "1", "2", b"caf\xe9 = 2\n"),
        ];
        for (content, old, new, expected) in cases {
            assert_eq!(edit(content, old, new, false).unwrap().content, expected, "{old:?}");
        }
    }

    #[test]
    fn every_match_is_replaced_only_on_request() {
        let content = b"x = 1\r\ny = x\r\n\r\nprint(x)\r\n";

        let edited = edit(content, "x", "count", true).unwrap();

        assert_eq!(edited.content, b"count = 1\r\ny = count\r\n\r\nprint(count)\r\n");
        assert_eq!(edited.lines, [1, 2, 4]);
        assert!(refusal(content, "x", "count").contains("occurs 3 times, on lines 1, 2, 4"));
        assert!(refusal(b"a\na\na\n", "a\na", "b").contains("occurs 2 times, on lines 1, 2"));
    }

    #[test]
    fn text_that_cannot_be_edited_exactly_is_refused() {
        assert!(refusal(b"a\0", "a", "b").contains("binary or UTF-16"));
        assert!(refusal(b"caf\xe9", "caf", "\u{e9}").contains("not UTF-8"));
        assert!(refusal(b"a\\b\n\x95\x5c", "\\", "/").contains("line 2 may begin inside"));
        assert!(edit("\u{8868}\\".as_bytes(), "\\", "/", false).is_ok());
        assert!(refusal(b"a", "", "b").contains("old is empty"));
        assert!(refusal(b"a", "a", "a").contains("the same"));
        let grown = edit(&[b'a'; 1000], "a", &"b".repeat(MAX_BYTES / 500), true);
        assert!(grown.unwrap_err().to_string().contains("limited to files of"));
    }

    #[test]
    fn a_miss_says_what_the_file_has() {
        let content = b"def f():\n\tif ready:\n\t\treturn 1\n\treturn 22\n";

        let spaces = refusal(content, "    if ready:\n        return 1", "pass");
        let changed = refusal(content, "\tif ready:\n\t\treturn 3", "pass");
        let done = refusal(content, "return 0", "return 22");
        let numbered = refusal(content, "2\t\tif ready:\n3\t\t\treturn 1", "pass");

        assert!(
            spaces.contains(r#"on line 2 the file has "\tif ready:\n\t\treturn 1""#),
            "{spaces}"
        );
        assert!(changed.contains(r#"line 3, where the file has "\t\treturn 1""#), "{changed}");
        assert!(done.contains("new is already on line 4"), "{done}");
        assert!(numbered.contains("line numbers"), "{numbered}");
        assert!(refusal(content, "elsewhere", "pass").contains("read the file again"));
    }
}
