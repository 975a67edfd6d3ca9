//! pip's requirements file format.

use std::sync::Arc;

use super::collect::{Collector, Entry};
use super::lock::is_strong;
use super::requirement::{self, Requirement};
use crate::ecosystems::Digest;
use crate::ecosystems::project::{
    NOT_IN_THE_REGISTRY, Place, Reading, Size, Source, ancestors, parent, shown,
};
use crate::ecosystems::python::spec;
use crate::text::pattern;

const MAX_DEPTH: usize = 32;
const MAX_FILES: usize = 64;
const MAX_HASHES: usize = 2000;

impl Collector<'_> {
    /// Reads the requirements file at `path`, which the line at `from` includes.
    pub fn add_file(
        &mut self,
        path: &str,
        from: Option<&Place>,
        is_constraint: bool,
    ) -> Reading<()> {
        let source = match from {
            None => self.workspace.require(path, Size::Manifest)?,
            Some(from) if self.including.iter().any(|open| open == path) => {
                return Err(
                    from.refuse(&format!("{} includes itself; remove that line", shown(path)))
                );
            }
            Some(from) if self.including.len() == MAX_DEPTH || self.files.len() == MAX_FILES => {
                return Err(from.refuse(&format!(
                    "a project includes at most {MAX_FILES} files, {MAX_DEPTH} deep"
                )));
            }
            Some(from) => (self.workspace.read(path, Size::Manifest)?).ok_or_else(|| {
                from.refuse(&format!("there is no file at '{}' in the workspace", shown(path)))
            })?,
        };
        if self.files.insert((path.to_owned(), is_constraint)) {
            self.including.push(path.to_owned());
            for (line, place) in lines(&source) {
                self.add_line_of_file(&line, &place, is_constraint)?;
            }
            self.including.pop();
        }
        Ok(())
    }

    fn add_line_of_file(&mut self, line: &str, place: &Place, is_constraint: bool) -> Reading<()> {
        let bases = Vec::from_iter(ancestors(self.folder));
        let editable = pattern!(r"^(?:-e|--editable[=\s])\s*(.*?)(?:\s--.*)?$").captures(line);
        let start = pattern!(r"(^|\s)-").find(line).map_or(line.len(), |found| found.start());
        let (wanted, options) = match editable.map(|found| found.extract()) {
            Some((_, [target])) => (target, ""),
            None => line.split_at(start),
        };
        let options =
            shlex::split(options).ok_or_else(|| place.refuse("a quotation mark is not closed"))?;
        let hashes = self.add_options(options, place)?;
        if let Some(target) =
            as_path(wanted).or((start == 0 && !wanted.is_empty()).then(|| wanted.into()))
        {
            // pip goes by where it is run, which for `requirements/dev.txt` is a folder further up.
            if let Some(base) = self.add_path(&target, &bases, place)? {
                self.working_folder = base;
            }
        } else if !wanted.is_empty()
            && let Some(parsed) = Requirement::parse(wanted, place, self.platform)?
        {
            self.add_requirement(Requirement { hashes, ..parsed }, is_constraint)?;
        }
        Ok(())
    }

    /// Follows the options that lead to more packages, and returns the line's hashes. The rest are the installer's to judge.
    fn add_options(&mut self, options: Vec<String>, place: &Place) -> Reading<Vec<Digest>> {
        let (mut options, mut hashes) = (options.into_iter(), Vec::new());
        while let Some(token) = options.next() {
            let found = pattern!(r"^(--[a-z-]+|-[a-zA-Z])=?((?s).*)$").captures(&token);
            let Some((_, [option, attached])) = found.map(|found| found.extract()) else {
                continue;
            };
            let mut value = || {
                let given =
                    if attached.is_empty() { options.next() } else { Some(attached.to_owned()) };
                given.ok_or_else(|| place.refuse(&format!("{option} needs a value")))
            };
            // pip takes any prefix of a long option that no other has.
            let is = |short: &str, long: &str| {
                option == short || (option.len() > 3 && long.starts_with(option))
            };
            if is("-r", "--requirement") || is("-c", "--constraint") {
                let path = Some(value()?).filter(|path| !path.contains("://"));
                let path =
                    path.and_then(|path| self.workspace.resolve(parent(place.path()), &path));
                let path = path.ok_or_else(|| {
                    place.refuse(
                        "a file that is included must be in the workspace, and not at a URL",
                    )
                })?;
                self.add_file(&path, Some(place), is("-c", "--constraint"))?;
            } else if is("-i", "--index-url") || is("", "--extra-index-url") || is("", "--pypi-url")
            {
                self.query.check_index(&value()?, place, self.workspace)?;
            } else if is("-f", "--find-links") || (is("", "--no-index") && option.len() > 5) {
                return Err(place.refuse(&format!(
                    "{option}: packages come only from the operator's indexes; remove that option"
                )));
            } else if is("", "--hash") {
                let hash = Digest::try_from(value()?)
                    .ok()
                    .filter(|hash| is_strong(hash) && hashes.len() < MAX_HASHES);
                hashes.push(hash.ok_or_else(|| {
                    place.refuse(&format!(
                        "a hash is written --hash=sha256: and 64 hexadecimal digits, at most {MAX_HASHES} times"
                    ))
                })?);
            }
        }
        Ok(hashes)
    }

    /// Adds `./folder[extra] ; marker`, from the first of `bases` that has it. Returns that base.
    pub fn add_path(
        &mut self,
        line: &str,
        bases: &[&str],
        place: &Place,
    ) -> Reading<Option<String>> {
        let (target, condition) = requirement::split_marker(line);
        if !requirement::applies(condition, place, self.platform)? {
            return Ok(None);
        }
        let found = pattern!(r"^(?:file:)?([^:#\[]+)(?:#egg=[\w.-]+)?(?:\[([^\]]*)\])?$")
            .captures(target.trim_matches(['"', '\'']));
        let part = |index| {
            found.as_ref().and_then(|found| found.get(index)).map_or("", |part| part.as_str())
        };
        let path = Some(part(1).trim()).filter(|path| {
            !path.is_empty() && !path.starts_with("//") && !spec::looks_like_an_archive(path)
        });
        let (Some(path), Some(extras)) = (path, requirement::extras(part(2))) else {
            return Err(place.refuse(NOT_IN_THE_REGISTRY));
        };
        for base in bases {
            if let Some(folder) = self.workspace.resolve(base, path)
                && self.load(&folder)?.is_some_and(|project| project.is_installable)
            {
                self.add_entry(&Entry::Folder { folder, extras, place: place.clone() }, None)?;
                return Ok(Some((*base).to_owned()));
            }
        }
        Err(place.refuse("a path must be a folder in the workspace that has a pyproject.toml or a setup.py; for any other package, name a release in the registry"))
    }
}

/// The requirement as `./folder[extra] ; marker`, if it names a path.
pub(super) fn as_path(wanted: &str) -> Option<String> {
    if pattern!(r"^(\.|/|file:|[\w.-]+/)").is_match(wanted) {
        return Some(wanted.into());
    }
    let found =
        pattern!(r"^[\w.-]+\s*(\[[^\]]*\])?\s*@\s*((?:file:)?\.[^;]*)(.*)").captures(wanted)?;
    let part = |index| found.get(index).map_or("", |part| part.as_str().trim());
    Some([part(2), part(1), part(3)].concat())
}

/// Each logical line without its comments, and where it starts.
fn lines(source: &Arc<Source>) -> impl Iterator<Item = (String, Place)> {
    let mut physical = pattern!(r"\r\n?|\n").split(&source.text);
    let logical = std::iter::from_fn(move || {
        let (mut line, mut place) = (String::new(), None);
        for part in physical.by_ref() {
            place.get_or_insert_with(|| source.of(part));
            let part = pattern!(r"(^|\s)#").split(part).next().unwrap_or_default().trim_end();
            line.push_str(part.trim_end_matches('\\'));
            if !part.ends_with('\\') {
                break;
            }
        }
        Some((line.trim().to_owned(), place?))
    });
    logical.filter(|(line, _)| !line.is_empty())
}
