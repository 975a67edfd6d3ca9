//! What an agent should know about a call, beside its output. Notices become one text only as they leave the core.

use std::fmt;

use serde::{Deserialize, Serialize, Serializer};

/// What a notice is about. Code that must tell notices apart goes by this, and never by their words.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    /// Part of a program's output was dropped.
    OutputTruncated,
    /// Some figures were not saved, or not returned.
    FiguresOmitted,
    /// The interpreter still has a module that an install or an edit has replaced.
    StaleImport,
    /// The code has a line in IPython's own syntax.
    NotPython,
    /// The interpreter ended, and its variables with it.
    VariablesLost,
    /// Background processes were killed, or ended with a restart.
    ProcessesLost,
    /// The workspace's files are gone.
    FilesLost,
    /// A process was killed for its memory.
    OutOfMemory,
    /// Writing was stopped, since the disk is nearly full.
    DiskFull,
    /// The sandbox was changed in place to meet the policy.
    Tightened,
    /// A new sandbox took its place to meet the policy.
    Replaced,
    /// A new sandbox has the saved work of one that was idle.
    Restored,
    /// What came of bringing an earlier sandbox's packages back.
    PackagesRestored,
    /// A package was taken out of the sandbox, since it is no longer permitted.
    Recalled,
    /// What came of installing `preinstall` again.
    Preinstall,
    /// A connection out of the sandbox was refused, or failed.
    Egress,
    /// A program or a library is missing, and can be installed.
    MissingTool,
    /// The approver has yet to be asked.
    NeedsApproval,
    /// Part of a project was not installed as it is written.
    Project,
    /// The gateway's rules, or its upstream, changed the outcome of an install.
    Gateway,
    /// An install that failed or was cut short was undone.
    Undone,
    /// An install script failed.
    ScriptFailed,
    /// The installer was run as often as it may be.
    RunLimit,
    /// The receipt may not list all that was installed.
    IncompleteReceipt,
    /// It has a code of a later release's, or none.
    #[serde(other)]
    Other,
}

impl Code {
    /// Its stable name, which traces and records have.
    pub fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().to_owned()
    }

    /// A notice with this code.
    pub fn saying(self, message: impl Into<String>) -> Notice {
        Notice { code: self, message: message.into() }
    }
}

/// One thing that an agent should know.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notice {
    /// What it is about.
    pub code: Code,
    /// What happened, and what to do.
    pub message: String,
}

impl Notice {
    /// For a process that was killed in a sandbox whose memory limit is `megabytes`.
    pub fn out_of_memory(megabytes: i64) -> Self {
        Code::OutOfMemory.saying(format!(
            "the process was killed (exit code 137), most likely for passing the sandbox's \
             memory limit of {megabytes} MB (policy.memory_mb); use less memory"
        ))
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let heading = if self.code == Code::Gateway { "registry gateway: " } else { "" };
        write!(formatter, "{heading}{}", self.message)
    }
}

/// Notices, in the order in which they are told.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Notices(Vec<Notice>);

impl Notices {
    /// Whether there is nothing to tell.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The message of the first notice that has `code`.
    pub fn message_of(&self, code: Code) -> Option<&str> {
        self.0.iter().find(|notice| notice.code == code).map(|notice| notice.message.as_str())
    }

    /// Puts `notices` before those that it has.
    pub fn prepend(&mut self, notices: impl IntoIterator<Item = Notice>) {
        self.0.splice(0..0, notices);
    }

    /// The names of the codes, each once and with commas between them. They hold nothing from a request.
    pub fn codes(&self) -> String {
        let names =
            indexmap::IndexSet::<_>::from_iter(self.0.iter().map(|notice| notice.code.name()));
        Vec::from_iter(names).join(",")
    }

    /// All of them as the host's one `notice`, if there are any.
    pub fn text(&self) -> Option<String> {
        (!self.is_empty()).then(|| Vec::from_iter(self.0.iter().map(Notice::to_string)).join("; "))
    }
}

impl Serialize for Notices {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.text().serialize(serializer)
    }
}

impl From<Notice> for Notices {
    fn from(notice: Notice) -> Self {
        Self(vec![notice])
    }
}

impl Extend<Notice> for Notices {
    fn extend<I: IntoIterator<Item = Notice>>(&mut self, notices: I) {
        self.0.extend(notices);
    }
}

impl FromIterator<Notice> for Notices {
    fn from_iter<I: IntoIterator<Item = Notice>>(notices: I) -> Self {
        Self(Vec::from_iter(notices))
    }
}

impl IntoIterator for Notices {
    type Item = Notice;
    type IntoIter = std::vec::IntoIter<Notice>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn notices_keep_their_order_and_become_one_text() {
        let mut notices = Notices::from_iter([Code::Egress.saying("c"), Code::Egress.saying("d")]);
        notices.prepend([Code::Replaced.saying("a"), Code::Gateway.saying("b")]);

        assert_eq!(serde_json::json!(notices), "a; registry gateway: b; c; d");
        assert_eq!(notices.codes(), "replaced,gateway,egress");
        assert_eq!(notices.message_of(Code::Gateway), Some("b"));
        assert_eq!(notices.message_of(Code::DiskFull), None);
        assert!(serde_json::json!(Notices::default()).is_null());
    }
}
