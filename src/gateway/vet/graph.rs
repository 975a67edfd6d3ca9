//! Which releases need which packages, as far as one install has learnt it.
//!
//! A release counts once something needs it. Its work is bounded by what was added, and blocks.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};

use crate::ecosystems::registry::{Dependency, Hide, Protocol};
use crate::gateway::budget::Allowance;
use crate::gateway::refusal::Refusal;

/// The most times that a range is compared with a version.
const MAX_COMPARISONS: usize = 2_000_000;
/// Stands for all the extras of a package. No manifest can name it.
pub const EVERY_EXTRA: &str = "*";
/// What a remembered string or entry costs beside its text.
const ENTRY_BYTES: usize = 48;

/// A release whose dependencies are known.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Owner {
    pub name: String,
    pub version: String,
    /// Whether they are known only by the sandbox's word.
    pub is_claimed: bool,
}

/// A release to look up in the registry.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Lookup {
    pub name: String,
    /// A version, or else a range in which the installer's own choice is meant.
    pub selector: String,
    pub is_version: bool,
}

/// One need for a package.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Edge {
    pub range: String,
    extras: Vec<String>,
    /// `None` for what was asked for.
    pub owner: Option<Arc<Owner>>,
}

/// A dependency from outside the registry that has become needed, and the release that has it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Direct(pub Arc<Owner>, pub Hide);

#[derive(Default)]
struct Package {
    edges: IndexSet<Edge>,
    releases: Vec<Described>,
    /// The passive dependencies on it, while nothing else needs it.
    waiting: Queue,
}

struct Described {
    owner: Arc<Owner>,
    is_needed: bool,
    /// Each is taken once it is needed.
    dependencies: Vec<Option<Dependency>>,
    by_extra: HashMap<String, Vec<usize>>,
}

type Queue = Vec<(Option<Arc<Owner>>, Dependency)>;

impl Described {
    fn need(&mut self, extras: &[String], queue: &mut Queue) {
        let always = (!self.is_needed).then_some("");
        self.is_needed = true;
        let every = Vec::from_iter(
            (extras == [EVERY_EXTRA]).then(|| self.by_extra.keys().cloned()).into_iter().flatten(),
        );
        for extra in always.into_iter().chain(extras.iter().chain(&every).map(String::as_str)) {
            for index in self.by_extra.remove(extra).unwrap_or_default() {
                let dependency = self.dependencies.get_mut(index).and_then(Option::take);
                queue.extend(
                    dependency.map(|dependency| (Some(Arc::clone(&self.owner)), dependency)),
                );
            }
        }
    }
}

pub struct Graph {
    protocol: &'static dyn Protocol,
    allowance: Arc<Allowance>,
    packages: IndexMap<String, Package>,
    /// A hash of each description, since a release is read both as metadata and as a file.
    described: HashSet<u64>,
    hasher: RandomState,
    comparisons: usize,
    mentioned: HashSet<String>,
    /// The versions and the ranges of each package that have been looked up in the registry.
    pub followed: HashSet<Lookup>,
}

impl Graph {
    pub fn new(protocol: &'static dyn Protocol, allowance: Arc<Allowance>) -> Self {
        let (packages, described, hasher, mentioned, followed) = Default::default();
        Self {
            protocol,
            allowance,
            packages,
            described,
            hasher,
            comparisons: 0,
            mentioned,
            followed,
        }
    }

    /// Adds something that was asked for, or could have been.
    pub fn want(&mut self, dependency: Dependency) -> Result<Option<Direct>, Refusal> {
        self.spread(vec![(None, dependency)])
    }

    /// Learns what a release depends on. With `is_needed`, it counts though nothing is known to need it.
    pub fn describe(
        &mut self,
        owner: Owner,
        dependencies: Vec<Dependency>,
        is_needed: bool,
    ) -> Result<Option<Direct>, Refusal> {
        if !self.described.insert(self.hasher.hash_one((&owner, &dependencies))) {
            return Ok(None);
        }
        let size = |dependency: &Dependency| {
            let texts = [&dependency.name, &dependency.range]
                .into_iter()
                .chain(&dependency.extras)
                .chain(&dependency.only_with);
            2 * ENTRY_BYTES + texts.map(|text| ENTRY_BYTES + text.len()).sum::<usize>()
        };
        self.allowance.charge(8 * ENTRY_BYTES + dependencies.iter().map(size).sum::<usize>())?;
        let mut by_extra: HashMap<String, Vec<usize>> = HashMap::new();
        for (index, dependency) in dependencies.iter().enumerate() {
            let always = dependency.only_with.is_empty().then(String::new);
            for extra in always.into_iter().chain(dependency.only_with.iter().cloned()) {
                by_extra.entry(extra).or_default().push(index);
            }
        }
        let package = self.packages.entry(owner.name.clone()).or_default();
        let dependencies = dependencies.into_iter().map(Some).collect();
        let mut release =
            Described { owner: Arc::new(owner), is_needed: false, dependencies, by_extra };
        let mut queue = Queue::new();
        if is_needed {
            release.need(&[], &mut queue);
        }
        for edge in package.edges.iter().rev() {
            connect(self.protocol, &mut self.comparisons, edge, &mut release, &mut queue)?;
        }
        package.releases.push(release);
        self.spread(queue)
    }

    fn spread(&mut self, mut queue: Queue) -> Result<Option<Direct>, Refusal> {
        let mut direct = None;
        while let Some((owner, dependency)) = queue.pop() {
            if let Some(why) = dependency.hide_reason() {
                direct = direct.or(owner.map(|owner| Direct(owner, why)));
                continue;
            }
            if dependency.is_passive && !self.needs(&dependency.name, None) {
                self.packages
                    .entry(dependency.name.clone())
                    .or_default()
                    .waiting
                    .push((owner, dependency));
                continue;
            }
            let Dependency { name, range, extras, .. } = dependency;
            if owner.is_none() && !self.packages.contains_key(&name) {
                self.allowance.charge(8 * ENTRY_BYTES + name.len())?;
            }
            let package = self.packages.entry(name).or_default();
            let edge = Edge { range, extras, owner };
            if !package.edges.contains(&edge) {
                for release in &mut package.releases {
                    connect(self.protocol, &mut self.comparisons, &edge, release, &mut queue)?;
                }
                package.edges.insert(edge);
                queue.append(&mut package.waiting);
            }
        }
        Ok(direct)
    }

    /// Notes names that a page mentions.
    pub fn mention(&mut self, names: &[String]) -> Result<(), Refusal> {
        for name in names {
            if self.mentioned.insert(name.clone()) {
                self.allowance.charge(ENTRY_BYTES + name.len())?;
            }
        }
        Ok(())
    }

    pub fn is_mentioned(&self, name: &str) -> bool {
        self.mentioned.contains(name)
    }

    /// Whether anything needs `version` of `name`, or with none, any version.
    pub fn needs(&self, name: &str, version: Option<&str>) -> bool {
        self.edges(name)
            .any(|edge| version.is_none_or(|version| self.protocol.satisfies(&edge.range, version)))
    }

    /// Whether only passive dependencies name it, so that an installer does without it.
    pub fn is_dispensable(&self, name: &str) -> bool {
        self.packages.get(name).is_some_and(|package| !package.waiting.is_empty())
    }

    /// Whether anything is known to name it.
    pub fn is_known(&self, name: &str) -> bool {
        self.needs(name, None) || self.is_dispensable(name)
    }

    pub fn edges(&self, name: &str) -> impl Iterator<Item = &Edge> + use<'_> {
        self.packages.get(name).into_iter().flat_map(|package| &package.edges)
    }

    /// The packages that anything needs, in the order that they were learnt of.
    pub fn needed(&self) -> impl Iterator<Item = &String> {
        self.packages.iter().filter(|(_, package)| !package.edges.is_empty()).map(|(name, _)| name)
    }

    /// The packages that need `name`, at any depth.
    pub fn dependents(&self, name: &str) -> HashSet<String> {
        let mut found = HashSet::new();
        let mut queue = vec![name];
        while let Some(name) = queue.pop() {
            let owners = self.edges(name).filter_map(|edge| edge.owner.as_ref());
            queue.extend(
                owners
                    .filter(|owner| found.insert(owner.name.clone()))
                    .map(|owner| owner.name.as_str()),
            );
        }
        found
    }
}

fn connect(
    protocol: &dyn Protocol,
    comparisons: &mut usize,
    edge: &Edge,
    release: &mut Described,
    queue: &mut Queue,
) -> Result<(), Refusal> {
    if release.by_extra.is_empty() || (release.is_needed && edge.extras.is_empty()) {
        return Ok(());
    }
    *comparisons += 1 + edge.extras.len() / 16;
    if *comparisons > MAX_COMPARISONS {
        return Err(Refusal::Limit(
            "the install's dependency graph is over the limit; install fewer packages at once"
                .into(),
        ));
    } else if protocol.satisfies(&edge.range, &release.owner.version) {
        release.need(&edge.extras, queue);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ecosystems;
    use crate::gateway::budget::Work;

    struct Lab(Graph);

    impl Lab {
        fn new() -> Self {
            Self(Graph::new(
                ecosystems::named("python").unwrap().protocol(),
                Work::new(Arc::default()).allowance(),
            ))
        }

        fn parse(&self, line: &str) -> Dependency {
            self.0.protocol.dependency(line, &Default::default()).unwrap()
        }

        fn want(&mut self, line: &str) -> Option<Direct> {
            self.0.want(self.parse(line)).unwrap()
        }

        fn describe(&mut self, name: &str, version: &str, lines: &[&str]) -> Option<Direct> {
            let owner = Owner { name: name.into(), version: version.into(), is_claimed: false };
            self.0
                .describe(owner, lines.iter().map(|line| self.parse(line)).collect(), false)
                .unwrap()
        }
    }

    #[test]
    fn an_optional_dependency_is_needed_once_its_extra_is() {
        let mut lab = Lab::new();
        lab.want("app");
        lab.describe("app", "1", &["lib", "more; extra == 'x'", "z @ file:///z ; extra == 'y'"]);
        assert!(lab.0.needs("lib", None) && !lab.0.needs("more", None));

        assert_eq!(lab.want("app[x]"), None);
        assert!(lab.0.needs("more", None));
        assert_eq!(lab.want("app[y]").unwrap().0.name, "app");
    }

    #[test]
    fn only_a_release_in_range_counts_whichever_is_learnt_first() {
        let mut lab = Lab::new();
        lab.describe("lib", "1", &["old"]);
        lab.describe("lib", "2", &["new", "app"]);
        lab.describe("app", "1", &["lib>=2"]);
        assert_eq!(lab.0.needed().count(), 0);

        lab.want("app");

        assert!(
            lab.0.needs("new", None) && !lab.0.needs("old", None) && !lab.0.needs("lib", Some("1"))
        );
        assert_eq!(lab.0.dependents("new"), ["lib".to_owned(), "app".to_owned()].into());
    }
}
