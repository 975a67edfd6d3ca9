//! The addresses that a lock file has for releases, where a registry lays its files out in a way of its own.

use std::collections::{BTreeMap, HashMap};

use url::Url;

/// They are the sandbox's word. Each only selects a release, which is then vetted as any other.
#[derive(Default)]
pub struct LockedAddresses {
    usual_paths: HashMap<String, String>,
    by_usual_path: HashMap<String, Url>,
}

impl LockedAddresses {
    /// `addresses` has the usual path for each address.
    pub fn new(addresses: &BTreeMap<String, String>) -> Self {
        let mut known = Self::default();
        for (url, usual) in
            addresses.iter().filter_map(|(url, usual)| Some((Url::parse(url).ok()?, usual)))
        {
            known.usual_paths.insert(url.path().into(), usual.clone());
            known.by_usual_path.insert(usual.clone(), url);
        }
        known
    }

    /// The usual path of the file that the lock has at `path`.
    pub fn usual_path(&self, path: &str) -> Option<&String> {
        self.usual_paths.get(path)
    }

    /// Where the lock has the file whose usual path is `path`.
    pub fn of(&self, path: &str) -> Option<&Url> {
        self.by_usual_path.get(path)
    }
}
