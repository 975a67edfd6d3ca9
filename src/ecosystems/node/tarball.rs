//! Reads what an npm tarball brings in by itself: the releases of its shrinkwrap, and its bundles.

use std::io::{self, Read};

use serde::Deserialize;
use serde_json::value::RawValue;

use super::packument;
use crate::ecosystems::bounded::{self, Map};
use crate::ecosystems::registry::{Contents, Dependency, MAX_DEPENDENCIES};
use crate::text::pattern;

const MAX_MEMBER_BYTES: u64 = 8 * 1024 * 1024;
const MAX_PATH_BYTES: u64 = 64 * 1024;
const MAX_UNPACKED_BYTES: u64 = 2 * 1024 * 1024 * 1024;
const MAX_NESTING: usize = 32;
const MAX_TEXT_BYTES: usize = 256;
pub(super) const READ_COST: u64 = 3 * MAX_MEMBER_BYTES;

/// A lock file, an entry in one, or a package's manifest.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct LockOrManifest<'a> {
    name: Option<String>,
    version: Option<String>,
    #[serde(borrow)]
    resolved: Option<&'a RawValue>,
    packages: Option<Map<'a, MAX_DEPENDENCIES>>,
    dependencies: Option<&'a RawValue>,
    link: bool,
}

/// It looks only at the members whose paths are wanted.
pub(super) fn read(content: impl Read, is_wanted: fn(&str) -> bool) -> io::Result<Contents> {
    let mut archive =
        tar::Archive::new(flate2::read::GzDecoder::new(content).take(MAX_UNPACKED_BYTES));
    let mut contents = Contents::default();
    let mut long_path = None;
    // Raw, since the library would read a long-name entry into memory whatever its size.
    for entry in archive.entries()?.raw(true) {
        let mut entry = entry?;
        let kind = entry.header().entry_type();
        if kind.is_gnu_longname() || kind.is_pax_local_extensions() {
            let text = read_text(&mut entry, MAX_PATH_BYTES)?;
            let in_pax =
                || Some(pattern!(r"(?m)^\d+ path=(.*)$").captures(&text)?.get(1)?.as_str());
            let path =
                if kind.is_gnu_longname() { Some(text.trim_end_matches('\0')) } else { in_pax() };
            long_path = path.map(str::to_owned).or(long_path);
            continue;
        }
        let path = long_path
            .take()
            .unwrap_or_else(|| String::from_utf8_lossy(&entry.path_bytes()).into_owned());
        if !is_wanted(&path) {
            continue;
        } else if pattern!(r"^[^/]+/npm-shrinkwrap\.json$").is_match(&path) {
            let text = read_text(&mut entry, MAX_MEMBER_BYTES)?;
            read_lock(&serde_json::from_str(&text)?, 0, &mut contents.dependencies)
                .ok_or(io::ErrorKind::InvalidData)?;
        } else if let Some(folder) =
            pattern!(r"/node_modules/((?:@[^/]+/)?[^/@.][^/]*)/package\.json$")
                .captures(&path)
                .and_then(|found| found.get(1))
        {
            let text = read_text(&mut entry, MAX_MEMBER_BYTES)?;
            let manifest: LockOrManifest<'_> = serde_json::from_str(&text).unwrap_or_default();
            let short = |text: String| text.chars().take(MAX_TEXT_BYTES).collect::<String>();
            let name = manifest.name.unwrap_or_else(|| folder.as_str().into());
            contents.bundled.push((short(name), short(manifest.version.unwrap_or_default())));
        }
        if contents.bundled.len() + contents.dependencies.len() > MAX_DEPENDENCIES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
    }
    Ok(contents)
}

fn read_text(reader: impl Read, limit: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    if reader.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
}

/// Lock files from version 2 list `packages` by their paths. Version 1 nests `dependencies`.
fn read_lock(lock: &LockOrManifest<'_>, depth: usize, found: &mut Vec<Dependency>) -> Option<()> {
    let nested;
    let entries = match (&lock.packages, lock.dependencies) {
        (Some(packages), _) => packages,
        (None, Some(dependencies)) if depth < MAX_NESTING => {
            nested = bounded::read::<Map<'_, MAX_DEPENDENCIES>>(dependencies)?;
            &nested
        }
        (None, dependencies) => return dependencies.is_none().then_some(()),
    };
    for (path, entry) in entries.0.iter().filter(|(path, _)| !path.is_empty()) {
        let entry: LockOrManifest<'_> = bounded::read(entry)?;
        let resolved = entry.resolved.and_then(bounded::read::<String>);
        // A link to a folder of the package itself, and that folder's own entry, fetch nothing.
        let own_folder = match entry.link {
            true => resolved.as_ref(),
            false => Some(path).filter(|path| {
                lock.packages.is_some() && resolved.is_none() && !path.contains("node_modules/")
            }),
        };
        if own_folder
            .is_some_and(|folder| pattern!(r"^[\w@-][\w@.-]*(/[\w@-][\w@.-]*)*$").is_match(folder))
        {
            continue;
        }
        let folder = path.rsplit("node_modules/").next()?;
        let mut dependency = packument::dependency(
            entry.name.as_deref().unwrap_or(folder),
            entry.version.as_deref().unwrap_or_default(),
        );
        // npm sends an http address to the gateway, whatever its host. It fetches any other by itself.
        if entry.link || resolved.is_some_and(|address| !address.starts_with("http")) {
            dependency.direct = Some("outside the registry");
        }
        (found.len() < MAX_DEPENDENCIES).then(|| found.push(dependency))?;
        if lock.packages.is_none() {
            read_lock(&entry, depth + 1, found)?;
        }
    }
    Some(())
}
