//! What a model reads of a result, and what is kept of one where there is little room. The end of long output stays,
//! since the error is there.

mod file;
mod page;
mod text;

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::Value;

pub use self::file::FileView;
pub use self::page::{Excerpt, Page, Window};
pub(crate) use self::text::highest;
use self::text::length;
pub use self::text::{clip, without_colours};
use crate::text::pattern;

/// About what one line of a receipt takes as JSON, less its hash.
const CHARS_A_LINE: usize = 50;
const MAX_NOTICE_CHARS: usize = 2000;
const MAX_RECEIPT_CHARS: usize = 500;
/// Of the whole reply to an install that succeeded, which the model needs little of.
const MAX_INSTALL_CHARS: usize = 3000;
const MAX_INSTALL_NOTICE_CHARS: usize = 1800;
/// Of each stream of its installer's output, less the chatter.
const MAX_INSTALLER_CHARS: usize = 600;
/// So many of the packages that were asked for are listed, whatever else the reply has.
const MIN_INSTALL_LINES: usize = 5;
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
        (self.stdout, self.stderr) = (without_colours(&self.stdout), without_colours(&self.stderr));
        self.shorten_receipt(MAX_RECEIPT_CHARS.min(limit));
        self.clip_streams("tool_output_max_chars", |stream| clip(stream, limit));
        self.notice = self.notice.map(|notice| clip(&notice, MAX_NOTICE_CHARS));
        self
    }

    /// For an install that succeeded: the installer's warnings, and as much of its receipt as fits beside `other_chars`.
    /// The packages that were `requested` come first, and their hashes are left to the result and the log.
    pub fn for_install(self, requested: &[String], limit: usize, other_chars: usize) -> Self {
        let notice = self.notice.map(|notice| clip(&notice, MAX_INSTALL_NOTICE_CHARS));
        let has_receipt = self.installed.as_ref().is_some_and(|lines| !lines.is_empty());
        let stdout = if has_receipt { String::new() } else { self.stdout };
        let [stdout, stderr] = [stdout, self.stderr].map(|stream| {
            clip(&without_chatter(&without_colours(&stream)), MAX_INSTALLER_CHARS.min(limit))
        });
        let texts = [stdout.as_str(), &stderr, notice.as_deref().unwrap_or_default()];
        let taken = other_chars + INSTALL_KEYS_CHARS + texts.map(length).iter().sum::<usize>();
        let mut installed = self.installed;
        if let Some(lines) = &mut installed {
            lines.iter_mut().for_each(|line| drop(line.shift_remove("hash")));
            lines.sort_by_key(|line| {
                !requested.iter().any(|name| line.get("name").is_some_and(|own| own == name))
            });
            let chars = |count| lines.iter().take(count).map(line_chars).sum::<usize>();
            let most = highest(lines.len(), |count| taken + chars(count) <= MAX_INSTALL_CHARS);
            lines.truncate(most.max(requested.len().min(MIN_INSTALL_LINES)));
        }
        Self { stdout, stderr, notice, installed }
    }
}

/// A reply has a space after each colon and each comma.
fn line_chars(line: &Line) -> usize {
    serde_json::json!(line).to_string().chars().count() + 2 * line.len() + 1
}

/// Leaves out progress, and advice that is not for a sandbox: the runner puts scripts on the PATH, and nobody there upgrades pip.
fn without_chatter(stream: &str) -> String {
    let chatter = pattern!(
        r"(?x) [━█\r]
        | ^\s*(Collecting|Downloading|Using\ |Looking\ in|Obtaining|Processing|Preparing|Getting|Checking|Building|Created\ wheel|Stored\ in
              |Installing\ (collected|build|backend)|Defaulting\ to\ user|Attempting\ uninstall|Found\ existing|Uninstalling|Consider\ adding
              |(Resolved|Prepared|Installed|Uninstalled|Audited|Checked|Downloaded|Built)\ |[-+~]\ \S+==|\[notice\]|npm\ notice)
        | ^\s*WARNING:\ (The\ scripts?\ .*not\ on\ PATH|Running\ pip\ as\ the\ 'root')
        | ^Requirement\ already\ satisfied:.*\(from\ [^-]
        | looking\ for\ funding | run\ `npm\ fund` | ^\s*$"
    );
    let stream = crate::text::clip(stream, 64 * 1024);
    // setuptools frames its advice to a package's authors in these signs, and Python adds a line of source.
    let stream =
        pattern!(r"(?m)^.*Warning: .*\n\s*!!\n(?s:.*?)\n\s*!!\n.*$").replace_all(&stream, "");
    Vec::from_iter(stream.lines().filter(|line| !chatter.is_match(line))).join("\n")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_advice_of_setuptools_is_chatter() {
        let advice = "  a.py:3: Warning: Editable.\n  !!\n\n    ***\n    Be careful.\n    ***\n\n  !!\n    with it:\n";

        assert_eq!(without_chatter(&format!("first\n{advice}last\n")), "first\nlast");
    }

    fn receipt(count: usize) -> Option<Vec<Line>> {
        let line = |number| json!({"name": format!("lib-{number}"), "version": "1.0", "hash": "a".repeat(71)});
        serde_json::from_value(Vec::from_iter((0..count).map(line)).into()).unwrap()
    }

    #[test]
    fn a_large_install_lists_what_was_asked_for_first() {
        let parts = Parts { installed: receipt(500), ..Parts::default() };

        let fitted = parts.for_install(&["lib-499".into()], 8000, 100);

        assert!((2300..=2900).contains(&json!(fitted).to_string().len()));
        assert_eq!(
            json!(fitted.installed.unwrap()[0]),
            json!({"name": "lib-499", "version": "1.0"})
        );
    }

    #[test]
    fn of_the_installers_output_only_what_matters_is_left() {
        let conflict = "ERROR: pip's dependency resolver does not currently take into account all the packages";
        let parts = Parts {
            stdout: "Collecting lib-0\n ━━━ 100%\nSuccessfully installed lib-0-1.0\n".into(),
            stderr: format!(
                "  WARNING: The script x is installed in '/h/bin' which is not on PATH.\n  Consider adding this directory\n{conflict}\n"
            ),
            ..Parts::default()
        };

        let with_receipt =
            Parts { installed: receipt(10), ..parts.clone() }.for_install(&[], 8000, 100);
        let without = parts.for_install(&[], 8000, 100);

        assert_eq!((with_receipt.stdout.as_str(), with_receipt.stderr.as_str()), ("", conflict));
        assert_eq!(with_receipt.installed.unwrap().len(), 10);
        assert_eq!(without.stdout, "Successfully installed lib-0-1.0");
    }
}
