//! The files that agents have shared with people, in a folder that any number of processes may share. Everything here blocks.
//!
//! A file is in a folder that is named by its token. A conversation's folder has an empty file for each of its tokens.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::{ErrorCode, Result};
use crate::text::pattern;

const FORMAT: u32 = 1;
const ABOUT: &str = "about.json";
const CONTENT: &str = "content";
/// Of one conversation.
const MAX_FILES: usize = 1000;
const MAX_BYTES: u64 = 2 * 1024 * 1024 * 1024;
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);
const MAX_STEM_BYTES: usize = 100;
const MAX_EXTENSION_BYTES: usize = 16;

/// The last part of `name`, so changed that it means only itself in a path, a command, a URL and a prompt.
pub fn safe_name(name: &str) -> String {
    let last = name.rsplit(['/', '\\']).next().unwrap_or_default();
    let plain = pattern!(r"[^\p{L}\p{M}\p{N}._-]+").replace_all(last, "_");
    let plain = plain.trim_start_matches(['.', '-']).trim_end_matches('.');
    let (stem, extension) =
        match plain.rfind('.').filter(|dot| plain.len() - dot <= MAX_EXTENSION_BYTES) {
            Some(dot) => plain.split_at(dot),
            None => (plain, ""),
        };
    let stem = stem.split_at(stem.floor_char_boundary(MAX_STEM_BYTES)).0;
    format!("{}{extension}", if stem.is_empty() { "file" } else { stem })
}

/// One shared file.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedFile {
    v: u32,
    /// What finds it. It cannot be guessed.
    pub token: String,
    /// Its name, which is safe.
    pub name: String,
    /// Its bytes.
    pub size: u64,
    /// When it was shared.
    pub shared_at: Timestamp,
    /// When it goes.
    pub expires_at: Timestamp,
    /// Where its content is.
    #[serde(skip_deserializing)]
    pub path: PathBuf,
}

/// All of them.
pub struct SharedFiles(PathBuf);

fn make(folder: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

impl SharedFiles {
    /// The number in its folder's name is the version of its layout.
    pub fn new(state_dir: &Path) -> Self {
        Self(state_dir.join("shared-1"))
    }

    fn index(&self, conversation: &str) -> PathBuf {
        self.0.join(format!("of-{}", hex::encode(Sha256::digest(conversation))))
    }

    /// Keeps `content` for `length`.
    pub fn add(
        &self,
        conversation: &str,
        name: &str,
        content: &[u8],
        length: Duration,
    ) -> Result<SharedFile> {
        let (earlier, size) = (self.of_conversation(conversation), content.len() as u64);
        if earlier.len() >= MAX_FILES
            || earlier.iter().map(|file| file.size).sum::<u64>() + size > MAX_BYTES
        {
            return Err(ErrorCode::TooLarge
                .error(format!("a conversation can have {MAX_FILES} shared files, of 2 GiB in all"))
                .with_hint("share a smaller file, or wait until earlier ones expire"));
        }
        let token = String::from_iter([(); 2].map(|()| uuid::Uuid::new_v4().simple().to_string()));
        let (folder, shared_at) = (self.0.join(&token), Timestamp::now());
        let expires_at = shared_at.checked_add(length).unwrap_or(Timestamp::MAX);
        let mut file = SharedFile {
            v: FORMAT,
            token,
            name: safe_name(name),
            size,
            shared_at,
            expires_at,
            path: PathBuf::new(),
        };
        let write = |name: &str, bytes: &[u8]| {
            let mut partial = tempfile::NamedTempFile::new_in(&folder)?;
            partial.write_all(bytes)?;
            partial.as_file().sync_data()?;
            io::Result::Ok(partial.persist(folder.join(name)).map(drop)?)
        };
        let index = self.index(conversation);
        let keep = || {
            make(&folder)?;
            write(CONTENT, content)?;
            write(ABOUT, &serde_json::to_vec(&file)?)?;
            make(&index)?;
            File::create(index.join(&file.token)).map(drop)
        };
        if let Err(error) = keep() {
            let _ = fs::remove_dir_all(&folder);
            return Err(ErrorCode::Archive
                .error(format!(
                    "the file could not be kept in sandbox.state_dir ({})",
                    error.kind()
                ))
                .with_hint(
                    "it is still in the sandbox, so tell the operator and try again later",
                ));
        }
        file.path = folder.join(CONTENT);
        Ok(file)
    }

    fn read(&self, token: &str) -> Option<SharedFile> {
        let folder = self.0.join(pattern!("^[0-9a-f]{64}$").find(token)?.as_str());
        let file: SharedFile = serde_json::from_slice(&fs::read(folder.join(ABOUT)).ok()?).ok()?;
        (file.v == FORMAT).then(|| SharedFile { path: folder.join(CONTENT), ..file })
    }

    /// The file that has `token`, unless it has expired.
    pub fn find(&self, token: &str) -> Option<SharedFile> {
        self.read(token).filter(|file| Timestamp::now() < file.expires_at)
    }

    /// The files of one conversation, the oldest first.
    pub fn of_conversation(&self, conversation: &str) -> Vec<SharedFile> {
        let entries = fs::read_dir(self.index(conversation)).into_iter().flatten().flatten();
        let mut files =
            Vec::from_iter(entries.filter_map(|entry| self.find(entry.file_name().to_str()?)));
        files.sort_by_key(|file| file.shared_at);
        files
    }

    /// Removes the files that have expired, and what a killed process has left half written.
    pub fn prune(&self) {
        let entries = || fs::read_dir(&self.0).into_iter().flatten().flatten();
        let is_index =
            |entry: &fs::DirEntry| entry.file_name().to_string_lossy().starts_with("of-");
        let is_old = |entry: &fs::DirEntry| {
            entry
                .metadata()
                .and_then(|it| it.modified())
                .is_ok_and(|then| then.elapsed().is_ok_and(|age| age > ABANDONED_AFTER))
        };
        for entry in entries().filter(|entry| !is_index(entry)) {
            let has_ended = match self.read(&entry.file_name().to_string_lossy()) {
                Some(file) => file.expires_at <= Timestamp::now(),
                None => is_old(&entry) && !entry.path().join(ABOUT).exists(),
            };
            if has_ended {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        for index in entries().filter(is_index) {
            let was_unused = is_old(&index);
            for entry in fs::read_dir(index.path()).into_iter().flatten().flatten() {
                if !self.0.join(entry.file_name()).exists() {
                    let _ = fs::remove_file(entry.path());
                }
            }
            // It fails unless the folder is empty.
            let _ = was_unused.then(|| fs::remove_dir(index.path()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_safe_name_keeps_its_letters_and_its_extension() {
        let long = format!("{}.xlsx", "é".repeat(200));
        for (given, safe) in [
            ("../../etc/passwd", "passwd"),
            ("C:\\Users\\me\\Q3 report (final).xlsx", "Q3_report_final_.xlsx"),
            ("..", "file"),
            ("-rf", "rf"),
            (".env", "env"),
            ("a\n$(b);\u{202e}\0.csv", "a_b_.csv"),
            ("売上.csv", "売上.csv"),
            (&long, &format!("{}.xlsx", "é".repeat(50))),
        ] {
            assert_eq!(safe_name(given), safe);
        }
    }

    #[test]
    fn a_file_is_its_conversations_alone_until_it_expires() {
        let state = tempfile::tempdir().unwrap();
        let files = SharedFiles::new(state.path());
        let kept = files.add("a", "out/r.pdf", b"PDF", Duration::MAX).unwrap();
        let expired = files.add("a", "old", b"", Duration::ZERO).unwrap();

        assert_eq!(files.find(&kept.token).as_ref(), Some(&kept));
        let own_folder = files.0.file_name().unwrap().display();
        assert_eq!(files.find(&format!("../{own_folder}/{}", kept.token)), None);
        assert_eq!(
            (files.of_conversation("a"), files.of_conversation("b")),
            (vec![kept.clone()], vec![])
        );
        files.prune();
        assert!(kept.path.exists() && !expired.path.exists());
    }
}
