//! What an install added to its sandbox, checked against what was served.

use std::collections::{BTreeSet, HashMap, HashSet};

use crate::ecosystems::Ecosystem;
use crate::ecosystems::tooling::InstalledPackage;
use crate::text::{self, pattern};

/// One line of a receipt.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub struct Installed {
    /// The package's normalised name.
    pub name: String,
    /// Its version.
    pub version: String,
    /// The hash of the file that was served, or of the archive that it was built from, as `algorithm:hex`.
    pub hash: String,
    /// Whether it was built from source, in a throw-away sandbox.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub built: bool,
}

/// Where a release came from, and what it needs.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Origin {
    /// The index's address, with no login.
    pub index: String,
    /// The name of the file that it was in.
    pub file: String,
    /// The names of the packages that it needs.
    pub dependencies: Vec<String>,
}

/// A file that the gateway served.
#[derive(Debug, Clone)]
pub struct Served {
    pub line: Installed,
    pub origin: Origin,
    /// The names and versions of the packages inside it.
    pub bundled: Vec<(String, String)>,
    pub has_scripts: bool,
}

impl Served {
    /// About its size in memory.
    pub fn size(&self) -> usize {
        800 + self.origin.dependencies.iter().map(|name| 32 + name.len()).sum::<usize>()
            + self
                .bundled
                .iter()
                .map(|(name, version)| 64 + name.len() + version.len())
                .sum::<usize>()
    }
}

/// A package that has install scripts.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Scripted {
    pub name: String,
    pub version: String,
    /// Its folder, if it is certain that the release in it is the one that was served under that name.
    pub folder: Option<String>,
}

/// What is in a sandbox after an install.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Receipt {
    /// What the install added or replaced, by name.
    pub installed: Vec<Installed>,
    /// What it added that the gateway did not serve, in words that are safe to show.
    pub unserved: Vec<String>,
    /// What the sandbox says that the agent must know to use it, made safe to show.
    pub notes: Vec<String>,
    /// Those of `installed` that have install scripts.
    pub(crate) with_scripts: Vec<Scripted>,
    /// The version keys of every package that is there.
    pub(crate) present: HashMap<String, HashSet<String>>,
    origins: HashMap<(String, String), Origin>,
}

impl Receipt {
    /// Whether any version of `name` is in the sandbox.
    pub fn has(&self, name: &str) -> bool {
        self.present.contains_key(name)
    }

    /// Whether this release is in the sandbox.
    pub fn has_release(&self, ecosystem: &dyn Ecosystem, name: &str, version: &str) -> bool {
        self.present
            .get(name)
            .is_some_and(|versions| versions.contains(&ecosystem.protocol().version_key(version)))
    }

    /// Where one of its lines came from.
    pub fn origin(&self, line: &Installed) -> Option<&Origin> {
        self.origins.get(&(line.name.clone(), line.version.clone()))
    }

    /// Notes that the scripts in `folders` have been run, and returns their packages' names.
    pub fn take_scripts(&mut self, folders: &[String]) -> Vec<String> {
        let taken = self.with_scripts.extract_if(.., |package| {
            package.folder.as_ref().is_some_and(|folder| folders.contains(folder))
        });
        taken.map(|package| text::name(&package.name)).collect()
    }

    /// `own_folders` hold the project's own code, which is not reported.
    pub(crate) fn new(
        ecosystem: &dyn Ecosystem,
        before: &[InstalledPackage],
        after: &[InstalledPackage],
        served: &[Served],
        own_folders: &[String],
    ) -> Self {
        let key = |name: &str, version: &str| {
            (ecosystem.normalise(name), ecosystem.protocol().version_key(version))
        };
        let bundled = served.iter().flat_map(|file| {
            file.bundled.iter().map(move |(name, version)| (key(name, version), (file, false)))
        });
        let own =
            served.iter().map(|file| (key(&file.line.name, &file.line.version), (file, true)));
        // Of two files of one release, the installer fetched the one that it used last.
        let files: HashMap<_, _> = bundled.chain(own).collect();
        let unchanged: HashSet<_> = before
            .iter()
            .map(|package| (&package.name, &package.version, &package.stamp))
            .collect();
        let were_there: HashSet<_> =
            before.iter().map(|package| key(&package.name, &package.version)).collect();
        let mut installed = BTreeSet::new();
        let mut origins = HashMap::new();
        let mut unserved = BTreeSet::new();
        let mut with_scripts = BTreeSet::new();
        let is_own = |package: &&InstalledPackage| {
            package.folder.as_ref().is_some_and(|folder| own_folders.contains(folder))
        };
        // By release, since a build also leaves a record of the project in its folder.
        let own_releases: HashSet<_> = after
            .iter()
            .filter(is_own)
            .map(|package| key(&package.name, &package.version))
            .collect();
        let mut present: HashMap<_, HashSet<_>> = HashMap::new();
        for package in after {
            let recorded = package.recorded_as.iter().map(|(name, version)| (name, version));
            let identities: Vec<_> = std::iter::once((&package.name, &package.version))
                .chain(recorded)
                .map(|(name, version)| (key(name, version), version))
                .collect();
            for ((name, version), _) in &identities {
                present.entry(name.clone()).or_default().insert(version.clone());
            }
            let release = key(&package.name, &package.version);
            if unchanged.contains(&(&package.name, &package.version, &package.stamp))
                || (own_releases.contains(&release) && !files.contains_key(&release))
            {
                continue;
            }
            // The installer's record comes first where it is certain, since a package can give itself any name.
            let certain = identities.get(1).filter(|_| package.recorded_at.is_some());
            match certain
                .into_iter()
                .chain(&identities)
                .find_map(|(key, version)| Some((key, *version, files.get(key)?)))
            {
                Some((found @ (name, _), version, (file, is_own))) => {
                    let is_plain =
                        version.len() <= 256 && pattern!(r"^[A-Za-z0-9.+!_-]+$").is_match(version);
                    let version = if is_plain || !is_own { version } else { &file.line.version };
                    installed.insert(Installed {
                        name: name.clone(),
                        version: version.clone(),
                        ..file.line.clone()
                    });
                    // What a file needs is not what a package inside it does.
                    let dependencies =
                        if *is_own { file.origin.dependencies.clone() } else { Vec::new() };
                    origins.insert(
                        (name.clone(), version.clone()),
                        Origin { dependencies, ..file.origin.clone() },
                    );
                    let is_certain =
                        *is_own && certain.is_some_and(|(recorded, _)| recorded == found);
                    with_scripts.extend((package.has_build || (*is_own && file.has_scripts)).then(
                        || Scripted {
                            name: name.clone(),
                            version: version.clone(),
                            folder: package.recorded_at.clone().filter(|_| is_certain),
                        },
                    ));
                }
                None if were_there.contains(&release) => {}
                None => drop(unserved.insert(format!(
                    "{} {}",
                    text::name(&ecosystem.normalise(&package.name)),
                    text::name(&package.version)
                ))),
            }
        }
        Self {
            installed: Vec::from_iter(installed),
            unserved: Vec::from_iter(unserved),
            notes: Vec::new(),
            with_scripts: Vec::from_iter(with_scripts),
            present,
            origins,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ecosystems;

    fn present(name: &str, version: &str, stamp: &str) -> InstalledPackage {
        InstalledPackage {
            name: name.into(),
            version: version.into(),
            stamp: stamp.into(),
            ..InstalledPackage::default()
        }
    }

    fn line(name: &str, version: &str, hash: &str) -> Installed {
        Installed { name: name.into(), version: version.into(), hash: hash.into(), built: false }
    }

    #[test]
    fn only_what_is_new_and_was_served_is_in_the_receipt() {
        let serve =
            |line, bundled| Served { line, origin: Origin::default(), bundled, has_scripts: false };
        let served = [
            serve(line("cal-ver", "2024.01.05", "a"), vec![("inner".into(), "3".into())]),
            serve(line("looked-at", "1", "b"), vec![]),
            serve(line("kept", "1", "c"), vec![]),
        ];
        let before = [present("kept", "1", "old"), present("moved", "1", "old")];
        let after = [
            present("kept", "1", "old"),
            present("moved", "1", "new"),
            present("Cal_Ver", "2024.1.5", "new"),
            present("inner", "3", "new"),
            present("planted\n", "1", "new"),
        ];

        let receipt =
            Receipt::new(ecosystems::named("python").unwrap(), &before, &after, &served, &[]);

        assert_eq!(receipt.installed, [line("cal-ver", "2024.1.5", "a"), line("inner", "3", "a")]);
        assert_eq!(receipt.unserved, [r#""planted\n" 1"#]);
    }
}
