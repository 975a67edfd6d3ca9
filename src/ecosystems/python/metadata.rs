//! Reads what a wheel, a source archive or a metadata file depends on, without running any of it.

use std::io::{self, BufReader, Read, Seek, SeekFrom};

use indexmap::IndexSet;

use super::marker::{self, When};
use super::{normalise, spec};
use crate::ecosystems::registry::{Content, Contents, Dependency, MAX_DEPENDENCIES, Platform};
use crate::text::pattern;

const MEBIBYTE: u64 = 1024 * 1024;
/// Of the headers of a metadata file. Its description, which follows them, may be any size.
const MAX_HEADER_BYTES: u64 = 8 * MEBIBYTE;
/// Of `pyproject.toml` and `requires.txt`.
const MAX_MEMBER_BYTES: u64 = MEBIBYTE / 4;
const MAX_MEMBERS: usize = 8;
const MAX_EXTRAS: usize = 1000;
const MAX_NAME_BYTES: usize = 256;
/// The most that is read of a zip file, its directory included, which is held in memory.
pub(super) const MAX_ZIP_BYTES: u64 = 32 * MEBIBYTE;
const MAX_UNPACKED_BYTES: u64 = 2048 * MEBIBYTE;
/// What pip and uv build with when a source archive names nothing.
const DEFAULT_BUILD_TOOLS: [&str; 2] = ["setuptools", "wheel"];

/// Reads one PEP 508 requirement. `None` if `platform` never needs it, or it names nothing.
pub(super) fn requirement(line: &str, platform: &Platform) -> Option<Dependency> {
    let (name, rest) = spec::split_name(line.trim());
    let rest = rest.trim_start();
    let (extras, rest) =
        rest.strip_prefix('[').and_then(|rest| rest.split_once(']')).unwrap_or(("", rest));
    let url = rest.trim_start().strip_prefix('@');
    let (range, marker) = match url {
        // A URL may hold a semicolon, so one starts a marker only beside a space.
        Some(url) => (
            "",
            pattern!(r"^\s*\S+(?:\s+;|;\s)((?s).*)")
                .captures(url)
                .and_then(|found| found.get(1))
                .map(|marker| marker.as_str()),
        ),
        None => rest.split_once(';').map_or((rest, None), |(range, marker)| (range, Some(marker))),
    };
    let only_with = match marker.map_or(When::Always, |marker| marker::evaluate(marker, platform)) {
        When::Always => Vec::new(),
        When::With(extras) if extras.is_empty() => return None,
        When::With(extras) => extras.into_iter().collect(),
    };
    let is_name = |name: &&str| name.len() <= MAX_NAME_BYTES && spec::is_name(name);
    (is_name(&name) || url.is_some()).then(|| Dependency {
        is_passive: false,
        name: normalise(name.get(..MAX_NAME_BYTES).unwrap_or(name)),
        range: if range.len() > MAX_NAME_BYTES {
            String::new()
        } else {
            range.replace(['(', ')', ' ', '\t'], "")
        },
        extras: extras
            .split(',')
            .map(str::trim)
            .filter(is_name)
            .map(normalise)
            .take(MAX_EXTRAS)
            .collect(),
        only_with,
        direct: url.map(|_| "a URL"),
    })
}

/// The requirements that have been read. Repeats count once.
struct Requirements<'a> {
    platform: &'a Platform,
    found: IndexSet<Dependency>,
    /// Each requirement and each extra in one counts.
    size: usize,
}

impl<'a> Requirements<'a> {
    fn new(platform: &'a Platform) -> Self {
        Self { platform, found: IndexSet::new(), size: 0 }
    }

    fn add(&mut self, line: &str) -> io::Result<()> {
        if let Some(dependency) = requirement(line, self.platform) {
            let size = 1 + dependency.extras.len() + dependency.only_with.len();
            self.size += if self.found.insert(dependency) { size } else { 0 };
        }
        if self.size > 2 * MAX_DEPENDENCIES {
            Err(io::ErrorKind::FileTooLarge.into())
        } else {
            Ok(())
        }
    }

    /// Reads a core metadata file, and returns its headers. It finds at least what Python's parser does.
    fn add_metadata(&mut self, reader: impl Read) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        reader.take(MAX_HEADER_BYTES + 1).read_to_end(&mut bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        let headers = match pattern!(r"\n\r?\n").find(&text) {
            Some(blank) => text.split_at(blank.start()).0,
            None if bytes.len() as u64 > MAX_HEADER_BYTES => {
                return Err(io::ErrorKind::FileTooLarge.into());
            }
            None => &text,
        };
        let header = pattern!(
            r"(?i)(?:^|[\r\n])requires-dist[ \t]*:([^\r\n]*(?:(?:\r\n|\r|\n)[ \t][^\r\n]*)*)"
        );
        for value in header.captures_iter(headers).filter_map(|found| found.get(1)) {
            self.add(&value.as_str().replace(['\r', '\n'], ""))?;
        }
        Ok(format!("{}\n", headers.trim_end()).into_bytes())
    }

    /// Reads a member of an archive. Returns its headers if it is a core metadata file.
    fn add_member(&mut self, path: &str, reader: impl Read) -> io::Result<Option<Vec<u8>>> {
        if !path.ends_with(".toml") && !path.ends_with(".txt") {
            return self.add_metadata(reader).map(Some);
        }
        let mut bytes = Vec::new();
        if reader.take(MAX_MEMBER_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_MEMBER_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let text = String::from_utf8_lossy(&bytes);
        if path.ends_with(".toml") {
            self.add_pyproject(&text)
        } else {
            self.add_requires_txt(&text)
        }
        .map(|()| None)
    }

    fn add_pyproject(&mut self, text: &str) -> io::Result<()> {
        let project: toml::Table = text.parse().unwrap_or_default();
        let list = |(table, key)| project.get(table)?.get(key)?.as_array();
        let lists = [("build-system", "requires"), ("project", "dependencies")]
            .into_iter()
            .filter_map(list);
        lists.flatten().filter_map(toml::Value::as_str).try_for_each(|line| self.add(line))
    }

    /// Sections are headed `[extra]`, `[:marker]` or `[extra:marker]`.
    fn add_requires_txt(&mut self, text: &str) -> io::Result<()> {
        let mut condition = String::new();
        for line in text.split(char::is_control).map(str::trim) {
            match line.strip_prefix('[').and_then(|heading| heading.strip_suffix(']')) {
                Some(heading) if heading.len() > MAX_NAME_BYTES => condition.clear(),
                Some(heading) => {
                    let (extra, marker) =
                        heading.split_once(':').unwrap_or((heading, "os_name == 'posix'"));
                    condition = format!(" ; extra == '{extra}' and ({marker})");
                }
                None => self.add(&format!("{line}{condition}"))?,
            }
        }
        Ok(())
    }

    fn finish(self, metadata: Option<Vec<u8>>) -> Contents {
        Contents { dependencies: self.found.into_iter().collect(), metadata, ..Contents::default() }
    }
}

pub(super) fn read_metadata(reader: impl Read, platform: &Platform) -> io::Result<Contents> {
    let mut requirements = Requirements::new(platform);
    let headers = requirements.add_metadata(reader)?;
    Ok(requirements.finish(Some(headers)))
}

/// A zip file's directory takes several times its size once it is read.
pub(super) fn read_cost(filename: &str, size: u64) -> u64 {
    let is_zip = filename.ends_with(".whl") || filename.ends_with(".zip");
    3 * MAX_HEADER_BYTES + if is_zip { 6 * size.min(MAX_ZIP_BYTES) } else { 0 }
}

/// What a wheel or a source archive depends on, to run and to build.
pub(super) fn read_archive(
    filename: &str,
    content: &mut dyn Content,
    platform: &Platform,
) -> io::Result<Contents> {
    let mut requirements = Requirements::new(platform);
    if filename.ends_with(".whl") {
        let headers = read_zip(content, describes_wheel, &mut requirements)?;
        return Ok(requirements.finish(Some(headers.ok_or(io::ErrorKind::InvalidData)?)));
    } else if filename.ends_with(".zip") {
        read_zip(content, describes_source, &mut requirements)?;
    } else if filename.ends_with("gz") {
        read_tar(content, &mut requirements)?;
    }
    DEFAULT_BUILD_TOOLS.iter().try_for_each(|tool| requirements.add(tool))?;
    Ok(requirements.finish(None))
}

/// pip also reads a wheel's `requires.txt`.
fn describes_wheel(path: &str) -> bool {
    pattern!(r"^[^/]+\.dist-info/(METADATA|requires\.txt)$").is_match(path)
}

fn describes_source(path: &str) -> bool {
    let below_root = path.split_once('/').map_or("", |(_, rest)| rest);
    matches!(below_root, "PKG-INFO" | "pyproject.toml")
        || (below_root.ends_with(".egg-info/requires.txt") && below_root.matches('/').count() <= 2)
}

/// Returns the headers of the core metadata file among the `wanted` members, if there is one.
fn read_zip(
    content: &mut dyn Content,
    wanted: fn(&str) -> bool,
    requirements: &mut Requirements<'_>,
) -> io::Result<Option<Vec<u8>>> {
    let mut archive =
        zip::ZipArchive::new(Metered { inner: BufReader::new(content), left: MAX_ZIP_BYTES })?;
    let names = archive.file_names().flatten().filter(|name| wanted(name.as_ref()));
    let names: Vec<_> = names.take(MAX_MEMBERS + 1).map(String::from).collect();
    if names.len() > MAX_MEMBERS {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut headers = None;
    for name in names {
        headers = requirements.add_member(&name, archive.by_name(&name)?)?.or(headers);
    }
    Ok(headers)
}

fn read_tar(content: &mut dyn Content, requirements: &mut Requirements<'_>) -> io::Result<()> {
    let mut archive =
        tar::Archive::new(flate2::read::GzDecoder::new(content).take(MAX_UNPACKED_BYTES));
    let mut count = 0;
    // Raw, since a long-name entry would be read into memory whatever its size.
    for entry in archive.entries()?.raw(true) {
        let entry = entry?;
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        if describes_source(&path) && count < MAX_MEMBERS {
            count += 1;
            requirements.add_member(&path, entry)?;
        }
    }
    Ok(())
}

/// A reader that fails after `left` bytes, wherever they are read from.
pub(super) struct Metered<R> {
    pub inner: R,
    pub left: u64,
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
