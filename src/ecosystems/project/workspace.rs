//! What has been fetched of a sandbox's workspace. `project_files.py` is the other end.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use toml_parser::lexer::TokenKind;

use super::{MAX_FOLDERS, Query, Reading, Source, Stop};
use crate::ecosystems::bounded::{List, read};
use crate::ecosystems::tooling::SandboxInventory;
use crate::error::{Error, ErrorCode};
use crate::guest::GuestProgram;
use crate::text::{self, pattern};

const MEBIBYTE: usize = 1024 * 1024;
const MAX_PATHS: usize = 4000;
const MAX_PATH_BYTES: usize = 1024;
const MAX_PATH_DEPTH: usize = 64;
/// Of all the sandbox's answers, which have files in base 64.
const MAX_ANSWER_BYTES: usize = 32 * MEBIBYTE;
/// The most memory that one reading may take, and what a byte, a token and a table of TOML can.
const MAX_COST: usize = 200 * MEBIBYTE;
const BYTE_COST: usize = 400;
const TOKEN_COST: usize = 100;
const TABLE_COST: usize = 1000;

/// The most that is read of a file, in MiB.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Size {
    /// Only what kind of thing it is.
    Unread = 0,
    /// A file that people write.
    Manifest = 2,
    /// A file that tools write.
    Lock = 16,
}

/// What is at a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// A regular file.
    File,
    /// A directory.
    Folder,
    /// Nothing.
    Absent,
    /// A link that leaves the workspace.
    Outside,
    /// A file past its [`Size`].
    TooLarge,
    /// A pipe, a device, or a file that cannot be opened.
    Unreadable,
}

/// What a reader lacks.
#[derive(Debug, Default)]
pub struct Needs {
    paths: BTreeMap<String, Size>,
    globs: Vec<Glob>,
    program: Option<&'static str>,
    /// Whether it is the survey, and nothing else.
    pub is_survey: bool,
}

/// The folders below `base` that match `pattern` and have `manifest`.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize)]
struct Glob {
    base: String,
    pattern: String,
    manifest: &'static str,
}

impl Needs {
    /// The Python program that answers.
    pub const PROGRAM: GuestProgram = GuestProgram("project_files");

    /// Its input.
    pub fn request(&self) -> Vec<u8> {
        let paths = self.paths.iter().map(|(path, size)| (path, *size as usize * MEBIBYTE));
        let (paths, most) = (Vec::from_iter(paths), MAX_FOLDERS + 1);
        serde_json::json!({"paths": paths, "globs": self.globs, "most": most, "program": self.program}).to_string().into()
    }
}

struct Entry {
    size: Size,
    kind: Kind,
    source: Arc<Source>,
}

/// The files that readers have asked for.
#[derive(Default)]
pub struct Workspace {
    /// Its absolute path in the sandbox.
    pub root: String,
    /// The absolute path of the folder where the sandbox has what is ours.
    pub own_folder: String,
    /// Whether the folders of a partial plan have been built since it was first read.
    pub is_built: bool,
    /// The ecosystem's survey, once a reader has asked for it.
    pub survey: Option<SandboxInventory>,
    entries: HashMap<String, Entry>,
    /// `None` for one that leads out of the workspace.
    globs: HashMap<Glob, Option<Vec<String>>>,
    /// The path and the version of each program that was looked for, if the image has it.
    programs: HashMap<&'static str, Option<(String, String)>>,
    answered_bytes: usize,
    parsed_cost: Cell<usize>,
}

impl Workspace {
    /// The most bytes in the next answer, and the error past that.
    pub fn room(&self) -> (usize, Error) {
        let too_large = "the project's manifests are over the limit of 24 MiB in all; install its parts one at a time";
        (
            MAX_ANSWER_BYTES.saturating_sub(self.answered_bytes),
            ErrorCode::BadProject.error(too_large),
        )
    }

    /// The most memory that a reading takes once `more` bytes have been added.
    pub fn cost(&self, more: usize) -> u64 {
        ((self.answered_bytes + more) * BYTE_COST).min(MAX_COST) as u64
    }

    /// Takes the sandbox's `answer` to `needs`. `None` if it is not one.
    pub fn add(&mut self, needs: Needs, answer: &[u8]) -> Option<()> {
        #[derive(Deserialize)]
        struct Answer<'a> {
            root: String,
            own_folder: String,
            program: Option<(String, String)>,
            #[serde(borrow)]
            paths: List<'a, MAX_PATHS>,
            globs: List<'a, MAX_PATHS>,
        }
        self.answered_bytes += answer.len();
        let answer: Answer<'_> = serde_json::from_slice(answer).ok()?;
        let is_absolute = |path: &String| path.starts_with('/') && is_plain(path);
        self.root = Some(answer.root).filter(is_absolute)?;
        self.own_folder = Some(answer.own_folder).filter(is_absolute)?;
        let found = answer.program.filter(|(path, version)| is_absolute(path) && is_plain(version));
        self.programs.extend(needs.program.map(|name| (name, found)));
        for ((path, size), found) in needs.paths.into_iter().zip(answer.paths.0) {
            let (kind, content): (Kind, &str) = read(found)?;
            let bytes = STANDARD
                .decode(content)
                .ok()
                .filter(|bytes| bytes.len() <= size as usize * MEBIBYTE)?;
            // It follows a byte order mark, as PowerShell's `pip freeze > file` writes one for UTF-16.
            let text = encoding_rs::UTF_8.decode(&bytes).0.into_owned();
            let source = Arc::new(Source { path: path.clone(), text });
            self.entries.insert(path, Entry { size, kind, source });
        }
        for (glob, found) in needs.globs.into_iter().zip(answer.globs.0) {
            let folders = read::<List<'_, { MAX_FOLDERS + 1 }>>(found)?.0.into_iter();
            self.globs
                .insert(glob, folders.map(|folder| join("", &read::<String>(folder)?)).collect());
        }
        Some(())
    }

    /// Starts another reading.
    pub fn rewind(&self) {
        self.parsed_cost.set(0);
    }

    /// Stops unless all of `paths` have been fetched, so that they come together.
    pub fn want(&self, paths: impl IntoIterator<Item = (String, Size)>) -> Reading<()> {
        let mut needs = Needs::default();
        for (path, size) in paths {
            if self.entries.get(&path).is_none_or(|entry| entry.size < size) {
                let most = needs.paths.entry(path).or_insert(size);
                *most = size.max(*most);
            }
            if self.entries.len() + needs.paths.len() > MAX_PATHS {
                return Err(Stop::invalid(format!(
                    "the project refers to over {MAX_PATHS} files, which is the limit"
                )));
            }
        }
        if needs.paths.is_empty() { Ok(()) } else { Err(Stop::Needs(needs)) }
    }

    fn entry(&self, path: &str, size: Size) -> Reading<&Entry> {
        self.want([(path.to_owned(), size)])?;
        self.entries.get(path).ok_or_else(|| missing(path))
    }

    /// What is at `path`.
    pub fn kind(&self, path: &str) -> Reading<Kind> {
        Ok(self.entry(path, Size::Unread)?.kind)
    }

    /// Whether anything is at `path`.
    pub fn has(&self, path: &str) -> Reading<bool> {
        Ok(self.kind(path)? != Kind::Absent)
    }

    /// The file at `path`, or `None` if nothing is there.
    pub fn read(&self, path: &str, size: Size) -> Reading<Option<Arc<Source>>> {
        let entry = self.entry(path, size)?;
        Err(Stop::Refused(match entry.kind {
            Kind::File => return Ok(Some(Arc::clone(&entry.source))),
            Kind::Absent => return Ok(None),
            Kind::Folder => ErrorCode::IsADirectory
                .error(format!("'{}' is a directory", shown(path)))
                .with_hint("name a file in it"),
            Kind::Outside => ErrorCode::OutsideWorkspace
                .error(format!("'{}' is a link that leaves the workspace", shown(path)))
                .with_hint("put the file itself there"),
            Kind::Unreadable => ErrorCode::BadProject
                .error(format!("'{}' is not a regular file that can be read", shown(path))),
            Kind::TooLarge => ErrorCode::BadProject
                .error(format!(
                    "'{}' is over the limit of {} MiB for such a file",
                    shown(path),
                    entry.size as usize
                ))
                .with_hint("check that it is the right one, or split it"),
        }))
    }

    /// The file at `path`, which must be there.
    pub fn require(&self, path: &str, size: Size) -> Reading<Arc<Source>> {
        self.read(path, size)?.ok_or_else(|| missing(path))
    }

    /// The folders below `base` that have `manifest` and match `patterns`, of which `!pattern` takes some away.
    pub fn folders(
        &self,
        base: &str,
        patterns: &[String],
        manifest: &'static str,
    ) -> Reading<Vec<String>> {
        let too_many = || {
            Stop::invalid(format!(
                "'{}' has over {MAX_FOLDERS} workspaces, which is the limit",
                shown(base)
            ))
        };
        let unreadable = |pattern: &String| {
            let manifest = shown(&join(base, manifest).unwrap_or_default());
            Stop::invalid(format!(
                "{manifest}: the workspace pattern {} cannot be followed; write folders in the workspace, with *, ?, ** and {{a,b}}",
                text::name(pattern)
            ))
        };
        // One that was read otherwise than the installer reads it would hide a manifest from the checks.
        let is_unusual = |pattern: &&String| {
            !is_plain(pattern)
                || pattern!(r"[@+!?*]\(|\\|\[[\^\[]|^!!|\{[^}]*\.\.|(\{.*){4}").is_match(pattern)
        };
        if let Some(pattern) = patterns.iter().find(is_unusual) {
            return Err(unreadable(pattern));
        } else if patterns.len() > MAX_FOLDERS {
            return Err(too_many());
        }
        let glob = |pattern: &String| Glob {
            base: base.into(),
            pattern: pattern.trim_start_matches('!').into(),
            manifest,
        };
        let globs =
            Vec::from_iter(patterns.iter().map(glob).filter(|glob| !self.globs.contains_key(glob)));
        if !globs.is_empty() {
            return Err(Stop::Needs(Needs { globs, ..Needs::default() }));
        }
        let mut folders = indexmap::IndexSet::new();
        let found = patterns.iter().map(|pattern| {
            self.globs
                .get(&glob(pattern))
                .and_then(Option::as_ref)
                .ok_or_else(|| unreadable(pattern))
        });
        let (found, mut later) = (found.collect::<Reading<Vec<_>>>()?, HashSet::new());
        let mut excluded = HashSet::new();
        for (pattern, found) in patterns.iter().zip(found).rev() {
            if !pattern.starts_with('!') {
                later.extend(found);
                folders.extend(found.iter().cloned());
            } else if !found.iter().any(|folder| later.contains(folder)) {
                // To npm, a later pattern that takes a part of an exclusion back undoes all of it.
                excluded.extend(found);
            }
        }
        folders.retain(|folder| !excluded.contains(folder));
        folders.sort();
        if folders.len() > MAX_FOLDERS {
            return Err(too_many());
        }
        Ok(folders.into_iter().collect())
    }

    /// The path and the version of the image's own copy of program `name`.
    pub fn program(&self, name: &'static str) -> Reading<Option<&(String, String)>> {
        let needs = || Stop::Needs(Needs { program: Some(name), ..Needs::default() });
        self.programs.get(name).map(Option::as_ref).ok_or_else(needs)
    }

    /// Those of the files called `names` that `folder` has, by their paths.
    pub fn present(&self, folder: &str, names: &[&str]) -> Reading<Vec<String>> {
        let mut paths = Vec::from_iter(names.iter().filter_map(|name| join(folder, name)));
        self.want(paths.iter().map(|path| (path.clone(), Size::Unread)))?;
        paths.retain(|path| matches!(self.has(path), Ok(true)));
        Ok(paths)
    }

    /// The path in the sandbox of `name`, in the temporary folder of the install that `query` is for.
    pub fn temporary(&self, query: &Query, name: &str) -> String {
        format!("{}/{}/{name}", self.own_folder, query.temporary)
    }

    /// What the sandbox says of itself.
    pub fn survey(&self) -> Reading<&SandboxInventory> {
        self.survey.as_ref().ok_or(Stop::Needs(Needs { is_survey: true, ..Needs::default() }))
    }

    /// Like [`join`], for a `path` that may also be absolute.
    pub fn resolve(&self, folder: &str, path: &str) -> Option<String> {
        match path.strip_prefix(&self.root).filter(|rest| rest.is_empty() || rest.starts_with('/'))
        {
            Some(rest) => join("", rest.trim_start_matches('/')),
            None => join(folder, path),
        }
    }

    /// The path in the sandbox of the workspace's `path`.
    pub fn absolute(&self, path: &str) -> String {
        format!("{}/{path}", self.root).trim_end_matches('/').to_owned()
    }

    /// Parses TOML. A few bytes of it can make a whole table, so its tokens are counted first.
    pub fn toml<T: serde::de::DeserializeOwned>(&self, source: &Arc<Source>) -> Reading<T> {
        let cost = |token: toml_parser::lexer::Token| match token.kind() {
            TokenKind::Dot | TokenKind::LeftCurlyBracket | TokenKind::LeftSquareBracket => {
                TABLE_COST
            }
            _ => TOKEN_COST,
        };
        self.parsed_cost.update(|spent| {
            spent + toml_parser::Source::new(&source.text).lex().map(cost).sum::<usize>()
        });
        if self.parsed_cost.get() > MAX_COST {
            return Err(source.whole().refuse(
                "it has too many entries to be read; export its packages to a requirements file",
            ));
        }
        toml::from_str(&source.text).map_err(|error| {
            let place = error.span().map_or_else(|| source.whole(), |span| source.at(span.start));
            place.refuse(&format!("it cannot be read ({}); mend the file", error.message()))
        })
    }
}

fn missing(path: &str) -> Stop {
    Stop::Refused(
        ErrorCode::FileNotFound.error(format!("no file at '{}' in the workspace", shown(path))),
    )
}

fn is_plain(path: &str) -> bool {
    path.len() <= MAX_PATH_BYTES && !path.contains(char::is_control)
}

/// The workspace's path for `path`, as seen from `folder`. `None` if it is absolute, leaves, or is not plain.
pub fn join(folder: &str, path: &str) -> Option<String> {
    let mut parts = Vec::new();
    for part in folder
        .split('/')
        .chain((is_plain(path) && !path.starts_with('/')).then(|| path.split('/'))?)
    {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()?),
            name => parts.push(name),
        }
    }
    Some(parts.join("/")).filter(|joined| parts.len() <= MAX_PATH_DEPTH && is_plain(joined))
}

/// The folder that has `path`.
pub fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(folder, _)| folder)
}

/// `folder`, and each folder above it up to the workspace.
pub fn ancestors(folder: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(folder), |folder| (!folder.is_empty()).then(|| parent(folder)))
}

/// `path`, safe to show.
pub fn shown(path: &str) -> String {
    text::name(if path.is_empty() { "." } else { path })
}
