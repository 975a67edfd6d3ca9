//! A project's lock file. Its tool reads it too, so this finds only its hashes and what must be refused.

use std::collections::HashMap;
use std::sync::Arc;

use super::json::Object;
use super::{FIELDS, MAX_DEPTH, local_path};
use crate::ecosystems::Digest;
use crate::ecosystems::node::{packument, spec, versions};
use crate::ecosystems::plan::Lock;
use crate::ecosystems::project::{
    MAX_LOCKED, NOT_IN_THE_REGISTRY, Place, Reading, Source, ancestors, join, shown,
};
use crate::text::pattern;

#[derive(Default)]
pub(super) struct Locked {
    pub lock: Lock,
    /// The names whose pages npm reads to fill in an old lock file.
    pub looked_up: Vec<String>,
    /// The version at each path in the workspace.
    versions: HashMap<String, String>,
}

impl Locked {
    /// Finds the releases in a lock file of pnpm's or Yarn's, which check its hashes themselves.
    pub fn skim(source: &Arc<Source>) -> Reading<Self> {
        let mut locked = Self::default();
        locked.lock.file = shown(&source.path);
        let of_pnpm = pattern!(r"(?m)^  ['/]?((?:@[^/@\s]+/)?[^/@\s']+)[@/](\d[A-Za-z0-9.+-]*)");
        let of_yarn = pattern!(
            r#"(?m)^"?(?:[^\s"]+@npm:)?((?:@[^/@\s]+/)?[A-Za-z][^/@\s"]*)@.*\r?\n  version:? "?(\d[A-Za-z0-9.+-]*)"#
        );
        let form = if source.path.ends_with(".yaml") { of_pnpm } else { of_yarn };
        for (count, found) in form.captures_iter(&source.text).enumerate() {
            let (_, [name, version]) = found.extract();
            // pnpm lists each package twice.
            if count == 2 * MAX_LOCKED {
                return Err(source
                    .whole()
                    .refuse(&format!("it has over {MAX_LOCKED} packages, which is the limit")));
            }
            locked.lock.add(name, version, versions::key(version), []);
        }
        Ok(locked)
    }

    /// Reads npm's lock file of the project in `root`.
    pub fn read(source: &Arc<Source>, root: &str) -> Reading<Self> {
        let mut locked = Self::default();
        locked.lock.file = shown(&source.path);
        let file = Object::parse(source)?;
        if !file.is_set("packages") {
            locked.add_tree(&file, root, 0)?;
            return Ok(locked);
        }
        let packages = file.object("packages")?;
        for key in packages.keys() {
            let (entry, place) = (packages.object(key)?, packages.place(key));
            let outside = || {
                place.refuse(
                    "it names a folder outside the workspace; make the lock file again with npm",
                )
            };
            let path = join(root, key).ok_or_else(outside)?;
            if entry.is_set("link") {
                join(root, &entry.text("resolved").unwrap_or_default()).ok_or_else(outside)?;
            } else if key.contains("node_modules/") {
                locked.add(path, &entry, &place)?;
                for (field, _) in FIELDS
                    .iter()
                    .filter(|(field, _)| *field != "devDependencies" && !is_bundled(&entry))
                {
                    check_selectors(&entry.object(field)?)?;
                }
            }
        }
        Ok(locked)
    }

    /// The form of `lockfileVersion` 1.
    fn add_tree(&mut self, parent: &Object<'_>, folder: &str, depth: usize) -> Reading<()> {
        let children = parent.object("dependencies")?;
        for alias in children.keys() {
            let (entry, place) = (children.object(alias)?, children.place(alias));
            let path = join(folder, &format!("node_modules/{alias}")).filter(|_| depth < MAX_DEPTH);
            let path = path.ok_or_else(|| {
                place.refuse("its entries are nested too deeply; make the lock file again with npm")
            })?;
            self.add(path.clone(), &entry, &place)?;
            self.add_tree(&entry, &path, depth + 1)?;
            self.looked_up.push(alias.clone());
        }
        Ok(())
    }

    fn add(&mut self, path: String, entry: &Object<'_>, place: &Place) -> Reading<()> {
        let alias = path.rsplit("node_modules/").next().unwrap_or_default();
        let version = entry.text("version").unwrap_or_default();
        let release =
            packument::dependency(entry.text("name").as_deref().unwrap_or(alias), &version);
        // Any address on the web leads to the gateway. npm would follow the others as they are, and does
        // so whatever the entry's flags say of it.
        let is_folder =
            |text: &str| local_path(text).is_some_and(|path| !spec::looks_like_a_tarball(path));
        let is_elsewhere = |address: &String| {
            !(pattern!(r"^(https?://|$)").is_match(address)
                || (is_bundled(entry) && is_folder(address)))
        };
        if entry.text("resolved").filter(is_elsewhere).is_some() {
            return Err(entry.place("resolved").refuse(NOT_IN_THE_REGISTRY));
        } else if is_folder(&version) {
            return Ok(());
        } else if release.direct.is_some() {
            return Err(entry.place("version").refuse(NOT_IN_THE_REGISTRY));
        } else if self.versions.len() == MAX_LOCKED {
            return Err(
                place.refuse(&format!("it has over {MAX_LOCKED} packages, which is the limit"))
            );
        }
        let integrity = entry.text("integrity").filter(|integrity| !integrity.is_empty());
        let hash = integrity.map(|integrity| {
            Digest::from_integrity(&integrity).ok_or_else(|| {
                entry
                    .place("integrity")
                    .refuse("that is not a hash; make the lock file again with npm")
            })
        });
        self.lock.add(
            &release.name,
            &release.range,
            versions::key(&release.range),
            hash.transpose()?,
        );
        self.versions.insert(path, release.range);
        Ok(())
    }

    /// The version that `require(alias)` would find from `folder`.
    pub fn version(&self, folder: &str, alias: &str) -> Option<&str> {
        let found = ancestors(folder)
            .find_map(|above| self.versions.get(&join(above, &format!("node_modules/{alias}"))?));
        found.map(String::as_str)
    }
}

fn is_bundled(entry: &Object<'_>) -> bool {
    entry.is_set("inBundle") || entry.is_set("bundled")
}

/// A path is left to the gateway, which serves the release only if it bundles that folder.
fn check_selectors(listed: &Object<'_>) -> Reading<()> {
    for (alias, selector, place) in listed.texts()? {
        if local_path(&selector).is_none()
            && packument::dependency(&alias, &selector).direct.is_some()
        {
            return Err(place.refuse(NOT_IN_THE_REGISTRY));
        }
    }
    Ok(())
}
