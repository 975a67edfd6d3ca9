//! Which packages one install may fetch: those asked for, and what their metadata depends on.

use std::collections::{HashMap, HashSet};

use crate::ecosystems::registry::Dependency;

/// A bound on what hostile metadata can make us remember.
const MAX_ENTRIES: usize = 200_000;

#[derive(Default)]
struct Package {
    extras: HashSet<String>,
    /// Dependencies that wait for one of the package's extras to be wanted.
    optional: Vec<Dependency>,
    is_described: bool,
}

#[derive(Default)]
pub(super) struct NeededPackages {
    packages: HashMap<String, Package>,
    entries: usize,
}

impl NeededPackages {
    pub fn admits(&self, name: &str) -> bool {
        self.packages.contains_key(name)
    }

    /// Admits `wanted`, and whatever its extras are known to need.
    ///
    /// Returns the name of a required dependency that comes from a URL, if there is one.
    pub fn want(&mut self, mut wanted: Vec<Dependency>) -> Option<String> {
        let mut direct = None;
        while let Some(dependency) = wanted.pop() {
            if dependency.is_direct {
                direct = Some(dependency.name);
            } else if self.entries < MAX_ENTRIES {
                self.entries +=
                    usize::from(!self.admits(&dependency.name)) + dependency.extras.len();
                let Package { extras, optional, .. } =
                    self.packages.entry(dependency.name).or_default();
                extras.extend(dependency.extras);
                wanted.extend(optional.extract_if(.., |optional| {
                    optional.only_with.iter().any(|extra| extras.contains(extra))
                }));
            }
        }
        direct
    }

    /// Learns the dependencies of an admitted package. Returns what [`Self::want`] does.
    pub fn describe(&mut self, name: &str, dependencies: Vec<Dependency>) -> Option<String> {
        let package = self.packages.get_mut(name)?;
        package.is_described = true;
        let (needed, optional): (Vec<_>, Vec<_>) =
            dependencies.into_iter().partition(|dependency| {
                dependency.only_with.is_empty()
                    || dependency.only_with.iter().any(|extra| package.extras.contains(extra))
            });
        if self.entries + optional.len() < MAX_ENTRIES {
            self.entries += optional.len();
            package.optional.extend(optional);
        }
        self.want(needed)
    }

    /// An admitted package whose metadata the installer has not fetched.
    pub fn undescribed(&self) -> Option<String> {
        self.packages
            .iter()
            .filter(|(_, package)| !package.is_described)
            .map(|(name, _)| name)
            .min()
            .cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ecosystems::python::requirement;

    fn parse(lines: &[&str]) -> Vec<Dependency> {
        lines.iter().map(|line| requirement(line).unwrap()).collect()
    }

    #[test]
    fn an_optional_dependency_is_admitted_once_its_extra_is_wanted() {
        let mut needed = NeededPackages::default();
        needed.want(parse(&["app"]));
        needed
            .describe("app", parse(&["lib", "more; extra == 'x'", "z @ file:///z ; extra == 'y'"]));
        assert!(needed.admits("lib") && !needed.admits("more"));

        assert_eq!(needed.want(parse(&["app[x]"])), None);
        assert!(needed.admits("more"));
        assert_eq!(needed.want(parse(&["app[y]"])), Some("z".into()));
    }
}
