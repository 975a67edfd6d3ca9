//! What the installer is asked for, given what a project wants and what it has locked.

use std::collections::HashSet;

use indexmap::IndexMap;

use super::collect::Collector;
use super::direct;
use super::requirement::Requirement;
use crate::ecosystems::Digest;
use crate::ecosystems::plan::{Lock, Strictness};
use crate::ecosystems::project::{MAX_LOCKED, Place, Reading, shown};
use crate::ecosystems::python::{normalise, spec, versions};
use crate::text;

/// The releases that a lock file has for this sandbox.
pub(super) struct Pins {
    file: String,
    releases: IndexMap<String, (String, Vec<Digest>)>,
    /// The names whose locked versions outrank what the project asks.
    pub overridden: HashSet<String>,
    /// Why they are not all that the project needs, if that is known.
    pub doubt: Option<String>,
}

/// The arguments of one install.
#[derive(Default)]
pub(super) struct Selection {
    pub options: Vec<&'static str>,
    pub direct: Vec<(String, Place)>,
    pub indirect: Vec<String>,
    pub constraints: Vec<String>,
    pub lock: Lock,
    pub strictness: Strictness,
    pub notice: Option<String>,
}

impl Pins {
    pub fn new(path: &str) -> Self {
        Self {
            file: shown(path),
            releases: IndexMap::new(),
            overridden: HashSet::new(),
            doubt: None,
        }
    }

    /// Adds a release, and says whether the package had no other.
    pub fn add(
        &mut self,
        name: &str,
        version: &str,
        hashes: Vec<Digest>,
        place: &Place,
    ) -> Reading<bool> {
        let pin = format!("{name}=={version}");
        if pin.len() > 256
            || !spec::is_name(name)
            || spec::parse(&pin).ok().and_then(|parsed| parsed.pin()).is_none()
            || version.contains([',', ' '])
        {
            return Err(place.refuse(
                "a locked package needs a name and one version; make the lock file again",
            ));
        } else if self.releases.len() == MAX_LOCKED / 4 {
            return Err(place.refuse(&format!(
                "it locks over {} packages for this sandbox, which is the limit",
                MAX_LOCKED / 4
            )));
        }
        Ok(self.releases.entry(normalise(name)).or_insert((version.to_owned(), hashes)).0
            == version)
    }

    fn version(&self, wanted: &Requirement) -> Option<&str> {
        let (version, _) = self.releases.get(&wanted.name)?;
        (self.overridden.contains(&wanted.name) || versions::satisfies(&wanted.range, version))
            .then_some(version)
    }

    pub fn select(mut self, collector: &Collector<'_>) -> Selection {
        let unmet =
            Vec::from_iter(collector.wanted.iter().filter(|wanted| self.version(wanted).is_none()));
        self.releases.retain(|name, _| {
            collector.local_named(name).is_none()
                && !unmet.iter().any(|wanted| wanted.name == *name)
        });
        let spec = |wanted: &Requirement| {
            self.version(wanted)
                .map_or_else(|| wanted.spec(), |version| wanted.spec_in(&format!("=={version}")))
        };
        let mut selection = Selection {
            direct: direct(collector.wanted.iter().map(|wanted| (spec(wanted), wanted))),
            ..Selection::default()
        };
        let is_direct = |name: &String| collector.wanted.iter().any(|wanted| wanted.name == *name);
        let rest = self.releases.iter().filter(|(name, _)| !is_direct(name));
        selection.indirect =
            rest.map(|(name, (version, _))| format!("{name}=={version}")).collect();
        let stale = unmet.first().map(|wanted| {
            format!("it has no release of {} for {}", text::name(&wanted.name), wanted.place)
        });
        selection.notice = stale.or(self.doubt).map(|why| {
            format!("{} does not cover this install, since {why}; its other versions were kept, and the rest was resolved", self.file)
        });
        (selection.options, selection.strictness) = match selection.notice {
            None => (vec!["--no-deps"], Strictness::Names),
            Some(_) => (Vec::new(), Strictness::Versions),
        };
        if selection.notice.is_some() {
            selection.constraints = constraints(collector);
        }
        selection.lock.file = self.file;
        for (name, (version, hashes)) in self.releases {
            selection.lock.add(&name, versions::key(&version), hashes);
        }
        selection
    }
}

/// For a project with no lock file. As for pip, one hash in a requirements file means that every package needs one.
pub(super) fn by_hashes(collector: &Collector<'_>) -> Reading<Selection> {
    let mut selection = Selection {
        direct: direct(collector.wanted.iter().map(|wanted| (wanted.spec(), wanted))),
        constraints: constraints(collector),
        ..Selection::default()
    };
    for hashed in collector
        .constraints
        .iter()
        .chain(&collector.wanted)
        .filter(|wanted| !wanted.hashes.is_empty())
    {
        let pin = hashed.pin.as_ref().ok_or_else(|| {
            hashed.place.refuse("a requirement with a hash must be pinned, as in name==1.2.3")
        })?;
        selection.lock.add(&hashed.name, versions::key(pin), hashed.hashes.iter().cloned());
        selection.lock.file = shown(hashed.place.path());
    }
    if collector.requires_hashes || !selection.lock.hashes.is_empty() {
        selection.strictness = Strictness::Names;
        if let Some(bare) =
            collector.wanted.iter().find(|wanted| !selection.lock.hashes.contains_key(&wanted.name))
        {
            return Err(bare.place.refuse("it has no hash, and every requirement needs one once any has; add its hashes, or install it in a call of its own"));
        }
    }
    Ok(selection)
}

fn constraints(collector: &Collector<'_>) -> Vec<String> {
    let of_others = collector
        .constraints
        .iter()
        .filter(|constraint| collector.local_named(&constraint.name).is_none());
    of_others.map(|constraint| format!("{}{}", constraint.name, constraint.range)).collect()
}
