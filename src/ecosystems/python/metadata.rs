//! Reads what a wheel, a source archive or a metadata file depends on, without running any of it.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};

use mailparse::MailHeaderMap;

use super::index::METADATA_SUFFIX;
use super::{normalise, spec};
use crate::ecosystems::registry::Dependency;

const MAX_MEMBER_BYTES: u64 = 2 * 1024 * 1024;
const MAX_MEMBERS: usize = 8;
/// The most that is read of a zip file, its directory included, which is held in memory.
const MAX_ZIP_BYTES: u64 = 32 * 1024 * 1024;
const MAX_UNPACKED_BYTES: u64 = 2 * 1024 * 1024 * 1024;
/// What pip and uv build with when a source archive names nothing.
const DEFAULT_BUILD_TOOLS: [&str; 2] = ["setuptools", "wheel"];

/// Reads one PEP 508 requirement, as far as admission needs.
///
/// Of its marker, only the extras count: the sandbox's platform is not known here.
pub fn requirement(line: &str) -> Option<Dependency> {
    let (name, rest) = spec::split_name(line.trim());
    let rest = rest.trim_start();
    let (extras, rest) =
        rest.strip_prefix('[').and_then(|rest| rest.split_once(']')).unwrap_or(("", rest));
    let marker: String =
        rest.split_once(';').map_or("", |(_, marker)| marker).split_whitespace().collect();
    let quoted = |after: &str| after.split(['"', '\'']).nth(1).map(str::to_owned);
    let names = |names: Vec<String>| {
        names
            .iter()
            .map(|name| name.trim())
            .filter(|name| spec::is_name(name))
            .map(normalise)
            .collect()
    };
    (spec::is_name(name) && name.len() <= 256).then(|| Dependency {
        name: normalise(name),
        extras: names(extras.split(',').map(str::to_owned).collect()),
        only_with: names(marker.split("extra==").skip(1).filter_map(quoted).collect()),
        is_direct: rest.trim_start().starts_with('@'),
    })
}

/// What `file` depends on, to run and to build.
pub(super) fn dependencies(filename: &str, file: &File) -> io::Result<Vec<Dependency>> {
    let is_wheel = filename.ends_with(".whl");
    let members = if filename.ends_with(METADATA_SUFFIX) {
        vec![read_member("METADATA", file)?]
    } else if filename.ends_with(".tar.gz") {
        tar_members(file)?
    } else {
        zip_members(file, is_wheel)?
    };
    let mut lines: Vec<_> =
        members.iter().flat_map(|(name, text)| requirements_in(name, text)).collect();
    if !is_wheel && !filename.ends_with(METADATA_SUFFIX) {
        lines.extend(DEFAULT_BUILD_TOOLS.map(String::from));
    }
    Ok(lines.iter().filter_map(|line| requirement(line)).collect())
}

fn requirements_in(name: &str, text: &str) -> Vec<String> {
    if name.ends_with("pyproject.toml") {
        let project: toml::Table = text.parse().unwrap_or_default();
        let list = |(table, key)| project.get(table)?.get(key)?.as_array();
        let lists = [("build-system", "requires"), ("project", "dependencies")]
            .into_iter()
            .filter_map(list);
        lists.flatten().filter_map(|entry| Some(entry.as_str()?.to_owned())).collect()
    } else if name.ends_with("requires.txt") {
        // Sections are headed [extra] or [extra:marker].
        let mut extra = "";
        let lines = text.lines().filter_map(|line| match line.strip_prefix('[') {
            Some(heading) => {
                extra = heading
                    .split([':', ']'])
                    .next()
                    .filter(|name| name.len() <= 256)
                    .unwrap_or_default();
                None
            }
            None => Some(format!("{line} ; extra == '{extra}'")),
        });
        lines.take(10_000).collect()
    } else {
        mailparse::parse_headers(text.as_bytes())
            .map_or(Vec::new(), |(headers, _)| headers.get_all_values("Requires-Dist"))
    }
}

fn describes_source(path: &str) -> bool {
    let below_root = path.split_once('/').map_or("", |(_, rest)| rest);
    matches!(below_root, "PKG-INFO" | "pyproject.toml")
        || (below_root.ends_with(".egg-info/requires.txt") && below_root.matches('/').count() <= 2)
}

fn read_member(name: &str, reader: impl Read) -> io::Result<(String, String)> {
    let mut bytes = Vec::new();
    reader.take(MAX_MEMBER_BYTES).read_to_end(&mut bytes)?;
    Ok((name.to_owned(), String::from_utf8_lossy(&bytes).into_owned()))
}

fn zip_members(file: &File, is_wheel: bool) -> io::Result<Vec<(String, String)>> {
    let mut archive =
        zip::ZipArchive::new(Metered { inner: BufReader::new(file), left: MAX_ZIP_BYTES })?;
    let describes_wheel =
        |path: &str| path.ends_with(".dist-info/METADATA") && path.matches('/').count() == 1;
    let wanted =
        |path: &&str| if is_wheel { describes_wheel(path) } else { describes_source(path) };
    let names: Vec<_> = archive
        .file_names()
        .flatten()
        .filter(|name| wanted(&name.as_ref()))
        .take(MAX_MEMBERS)
        .map(String::from)
        .collect();
    names.iter().map(|name| read_member(name, archive.by_name(name)?)).collect()
}

fn tar_members(file: &File) -> io::Result<Vec<(String, String)>> {
    let mut archive =
        tar::Archive::new(flate2::read::GzDecoder::new(file).take(MAX_UNPACKED_BYTES));
    let mut members = Vec::new();
    // Raw, since a long-name entry would be read into memory whatever its size.
    for entry in archive.entries()?.raw(true) {
        let entry = entry?;
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        if describes_source(&path) && members.len() < MAX_MEMBERS {
            members.push(read_member(&path, entry)?);
        }
    }
    Ok(members)
}

/// A reader that fails after `left` bytes, wherever they are read from.
struct Metered<R> {
    inner: R,
    left: u64,
}

impl<R: Read> Read for Metered<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.left = self.left.checked_sub(count as u64).ok_or(io::ErrorKind::FileTooLarge)?;
        Ok(count)
    }
}

impl<R: Seek> Seek for Metered<R> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.inner.seek(position)
    }
}
