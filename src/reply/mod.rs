//! What a model reads of a result, and what is kept of one where there is little room. The end of long output stays,
//! since the error is there.

mod file;
mod text;

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::Value;

pub use self::file::FileView;
pub use self::text::clip;
use self::text::{highest, length};
use crate::text::pattern;

/// About what one line of a receipt takes as JSON, less its hash.
const CHARS_A_LINE: usize = 50;
const MAX_NOTICE_CHARS: usize = 2000;
const MAX_RECEIPT_CHARS: usize = 500;
/// Of the whole reply to an install that succeeded, which the model needs little of.
const MAX_INSTALL_CHARS: usize = 3000;
const MAX_INSTALL_NOTICE_CHARS: usize = 1800;
/// The room that its receipt leaves for the installer's output.
const MIN_OUTPUT_CHARS: usize = 200;
/// The keys of the receipt, of its count and of the notice, with their punctuation.
const INSTALL_KEYS_CHARS: usize = 60;

/// One line of a receipt, with its fields in the order that they are shown.
pub type Line = IndexMap<String, Value>;

/// The parts of a result that can be long.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Parts {
    /// Standard output.
    pub stdout: String,
    /// Standard error.
    pub stderr: String,
    /// The host's one notice.
    pub notice: Option<String>,
    /// The lines of an install's receipt.
    pub installed: Option<Vec<Line>>,
}

impl Parts {
    fn add_notice(&mut self, notice: String) {
        self.notice = Some(
            self.notice.take().map_or(notice.clone(), |earlier| format!("{earlier}; {notice}")),
        );
    }

    fn shorten_receipt(&mut self, chars: usize) {
        let count = chars / CHARS_A_LINE;
        if let Some(lines) = self.installed.as_mut().filter(|lines| lines.len() > count) {
            let notice = format!(
                "the receipt lists {count} of {} packages; the operator's log has them all",
                lines.len()
            );
            lines.truncate(count);
            self.add_notice(notice);
        }
    }

    fn clip_streams(&mut self, why: &str, clip: impl Fn(&str) -> String) {
        let stdout = clip(&self.stdout);
        let stderr = clip(&self.stderr);
        if stdout != self.stdout || stderr != self.stderr {
            self.add_notice(format!("output truncated to its start and end ({why}); redirect it to a file to keep all of it"));
        }
        self.stdout = stdout;
        self.stderr = stderr;
    }

    /// With each stream cut to `limit` characters, and a notice that says `why`.
    pub fn for_storage(mut self, limit: usize, why: &str) -> Self {
        self.shorten_receipt(limit);
        self.clip_streams(why, |stream| crate::text::clip(stream, limit).into_owned());
        self
    }

    /// Each stream takes `limit` characters of the reply at most, and the receipt and the notice a small fixed part.
    pub fn for_model(mut self, limit: usize) -> Self {
        self.shorten_receipt(MAX_RECEIPT_CHARS.min(limit));
        self.clip_streams("tool_output_max_chars", |stream| clip(stream, limit));
        self.notice = self.notice.map(|notice| clip(&notice, MAX_NOTICE_CHARS));
        self
    }

    /// For an install that succeeded: as much of its receipt and then of its output as fits beside `other_chars`.
    /// The packages that were `requested` come first.
    pub fn for_install(self, requested: &[String], limit: usize, other_chars: usize) -> Self {
        let notice = self.notice.map(|notice| clip(&notice, MAX_INSTALL_NOTICE_CHARS));
        let taken = other_chars + INSTALL_KEYS_CHARS + notice.as_deref().map_or(0, length);
        let room = MAX_INSTALL_CHARS.saturating_sub(taken);
        let streams = [self.stdout, self.stderr].map(|stream| without_progress_bars(&stream));
        let clipped =
            |chars: usize| streams.each_ref().map(|stream| clip(stream, chars.min(limit)));
        let output_chars =
            |chars| clipped(chars).iter().map(|stream| length(stream)).sum::<usize>();
        let mut installed = self.installed;
        let mut receipt_chars = 0;
        if let Some(lines) = &mut installed {
            lines.sort_by_key(|line| {
                !requested.iter().any(|name| line.get("name").is_some_and(|own| own == name))
            });
            let chars = |count| lines.iter().take(count).map(line_chars).sum::<usize>();
            let count =
                highest(lines.len(), |count| chars(count) + output_chars(MIN_OUTPUT_CHARS) <= room);
            receipt_chars = chars(count);
            lines.truncate(count);
        }
        let [stdout, stderr] =
            clipped(highest(room, |chars| receipt_chars + output_chars(chars) <= room));
        Self { stdout, stderr, notice, installed }
    }
}

/// A reply has a space after each colon and each comma.
fn line_chars(line: &Line) -> usize {
    serde_json::json!(line).to_string().chars().count() + 2 * line.len() + 1
}

fn without_progress_bars(stream: &str) -> String {
    let stream = crate::text::clip(stream, 4 * MAX_INSTALL_CHARS).replace("\r\n", "\n");
    pattern!(r"(?m)^.*[━█\r].*\n?").replace_all(&stream, "").into_owned()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_large_install_lists_what_was_asked_for_first_and_keeps_the_end_of_its_output() {
        let line = |number| {
            serde_json::from_value::<Line>(
                json!({"name": format!("lib-{number}"), "version": "1.0", "hash": "a".repeat(71)}),
            )
            .unwrap()
        };
        let parts = Parts {
            stdout: format!("{}━━━ 100%\nSuccessfully installed", "Collecting\n".repeat(9000)),
            installed: Some((0..500).map(line).collect()),
            ..Parts::default()
        };

        let fitted = parts.for_install(&["lib-499".into()], 8000, 100);

        assert!((2500..=2900).contains(&json!(fitted).to_string().len()));
        assert!(fitted.stdout.ends_with("Collecting\nSuccessfully installed"));
        assert_eq!(fitted.installed.unwrap().first(), Some(&line(499)));
    }
}
