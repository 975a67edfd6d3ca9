//! What `support.py` says of a call, in one line of its standard error. The agent's code can say it too.

use serde::Deserialize;

use crate::notice::{Code, Notice};
use crate::text;

pub(in crate::exec) const START: &str = "\x1eak-sandbox:";
const MAX_BYTES: usize = 16 * 1024;
/// `support.py` saves no more.
const MAX_FIGURES: usize = 20;
const MAX_NAMED: usize = 8;

/// A call's figures, and what else its agent should be told.
#[derive(Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Report {
    /// The workspace's paths of the figures that it showed.
    pub files: Vec<String>,
    has_more_figures: bool,
    replaced: Vec<String>,
    /// The workspace's modules whose files have changed since they were imported.
    edited: Vec<String>,
    /// An address that the code asked a browser to open.
    unopened: Option<String>,
}

impl Report {
    /// Takes the last report out of `stderr`, if it has one.
    pub fn take(stderr: &mut String) -> Option<Self> {
        let start = stderr.rfind(START)?;
        let (line, _) = stderr
            .get(start + START.len()..)?
            .split_once('\n')
            .filter(|(line, _)| line.len() <= MAX_BYTES)?;
        let (mut report, end): (Self, _) =
            (serde_json::from_str(line).ok()?, start + START.len() + line.len());
        stderr.replace_range(start..=end, "");
        report.files.retain(|path| {
            text::pattern!(r"^figures/figure-[0-9]{1,9}\.(png|jpeg|svg|html)$").is_match(path)
        });
        report.files.truncate(MAX_FIGURES);
        Some(report)
    }

    /// What the agent should know.
    pub fn notices(&self) -> impl Iterator<Item = Notice> {
        let list = |names: &[String]| {
            Vec::from_iter(names.iter().take(MAX_NAMED).map(|name| text::name(name))).join(", ")
        };
        let (names, edited) = (list(&self.replaced), list(&self.edited));
        let edited = (!edited.is_empty()).then(|| {
            Code::StaleImport.saying(format!(
                "the file of module {edited} has changed since it was imported; an import gets the new version, once that loads without an error"
            ))
        });
        let unopened = self.unopened.as_ref().map(|address| {
            Code::FiguresOmitted.saying(format!(
                "the sandbox has no browser, so nobody was shown {}; save the page in the workspace for the user",
                text::detail(address)
            ))
        });
        let replaced = (!names.is_empty()).then(|| {
            Code::StaleImport.saying(format!(
                "an install has replaced {names}, and the interpreter still has the version that it imported; \
                 run `import os; os._exit(0)` for a new interpreter, which has no variables"
            ))
        });
        let more = self.has_more_figures.then(|| {
            Code::FiguresOmitted.saying(format!("only the first {MAX_FIGURES} figures were saved"))
        });
        [replaced, edited, unopened, more].into_iter().flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_report_is_taken_and_only_its_figures_are_believed() {
        let mut stderr =
            format!("a{START}{{\"files\": [\"figures/figure-1.png\", \"secret\"]}}\nb");
        assert_eq!(Report::take(&mut stderr).unwrap().files, ["figures/figure-1.png"]);
        assert_eq!(stderr, "ab");
        for other in [format!("{START}{{}}"), format!("{START}[1\n"), String::new()] {
            assert_eq!(Report::take(&mut other.clone()), None);
        }
    }
}
