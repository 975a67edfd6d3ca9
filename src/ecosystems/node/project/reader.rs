//! Reads what a project's manifests ask of the registry, and plans its install.

use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};

use super::json::Object;
use super::lock::Locked;
use super::manager::{Choice, LOCK_FILES, Manager};
use super::members::Settings;
use super::{FIELDS, MANIFEST, MAX_DEPTH, PNPM_WORKSPACE, in_folder, local_path};
use crate::ecosystems::node::{Node, packument, spec, tooling, versions};
use crate::ecosystems::plan::{Plan, Target};
use crate::ecosystems::project::{
    MAX_DIRECT, MAX_FOLDERS, NOT_IN_THE_REGISTRY, Place, Project, Query, Reading, Size, Source,
    Stop, Tool, Workspace, shown,
};
use crate::text::pattern;

/// A package from the registry that a manifest names.
struct Wanted {
    /// The manifest's folder.
    folder: String,
    /// The folder in `node_modules` that it goes in.
    alias: String,
    name: String,
    range: String,
    is_expected: bool,
    place: Place,
}

pub(super) struct Reader<'a> {
    workspace: &'a Workspace,
    root: &'a str,
    manager: Manager,
    /// What has the project's catalogs.
    settings: Settings,
    has_dev: bool,
    pub has_left_out_dev: bool,
    /// The root, its workspaces, and the folders that they link to.
    folders: IndexSet<String>,
    /// How many of those are the root and its workspaces.
    own: usize,
    /// The version of each workspace, by its name.
    members: IndexMap<String, Option<String>>,
    wanted: Vec<Wanted>,
    /// The packages that npm resolves and then leaves out.
    looked_up: IndexSet<String>,
}

impl<'a> Reader<'a> {
    pub fn new(
        workspace: &'a Workspace,
        root: &'a str,
        folders: Vec<String>,
        manager: Manager,
        has_dev: bool,
    ) -> Reading<Self> {
        let mut members = IndexMap::new();
        for folder in &folders {
            let source = workspace.require(&in_folder(folder, MANIFEST), Size::Manifest)?;
            let manifest = Object::parse(&source)?;
            let name =
                manifest.text("name").or_else(|| folder.rsplit('/').next().map(String::from));
            members.extend(name.map(|name| (name, manifest.text("version"))));
        }
        let folders = IndexSet::from_iter([root.to_owned()].into_iter().chain(folders));
        let settings = match manager {
            Manager::Pnpm => Settings::read(&in_folder(root, PNPM_WORKSPACE), workspace)?,
            Manager::Yarn(2..) => Settings::read(&in_folder(root, ".yarnrc.yml"), workspace)?,
            _ => None,
        };
        Ok(Self {
            workspace,
            root,
            manager,
            settings: settings.unwrap_or_default(),
            has_dev,
            has_left_out_dev: false,
            own: folders.len(),
            folders,
            members,
            wanted: Vec::new(),
            looked_up: IndexSet::new(),
        })
    }

    pub fn read_manifests(&mut self) -> Reading<()> {
        let mut next = 0;
        while let Some(folder) = self.folders.get_index(next).cloned() {
            let rest = self.folders.iter().skip(next);
            self.workspace
                .want(rest.map(|folder| (in_folder(folder, MANIFEST), Size::Manifest)))?;
            if let Some(source) =
                self.workspace.read(&in_folder(&folder, MANIFEST), Size::Manifest)?
            {
                self.read_manifest(&folder, &source, next < self.own)?;
            }
            next += 1;
        }
        Ok(())
    }

    fn read_manifest(&mut self, folder: &str, source: &Arc<Source>, is_own: bool) -> Reading<()> {
        let manifest = Object::parse(source)?;
        if self.manager == Manager::Npm {
            check_overrides(&manifest.object("overrides")?, 0)?;
        }
        let dev = manifest.object("devDependencies")?;
        let (optional, peers) =
            (manifest.object("optionalDependencies")?, manifest.object("peerDependenciesMeta")?);
        for (field, is_sure) in FIELDS {
            for (alias, selector, place) in manifest.object(field)?.texts()? {
                let is_installed = match field {
                    "devDependencies" => self.has_dev,
                    "peerDependencies" if matches!(self.manager, Manager::Yarn(_)) => continue,
                    "peerDependencies" => !peers.object(&alias)?.is_set("optional"),
                    _ => true,
                };
                self.has_left_out_dev |= field == "devDependencies" && !is_installed;
                let Some(selector) = self.in_npms_terms(&alias, selector) else { continue };
                let dependency = packument::dependency(&alias, &selector);
                if let Some(path) = local_path(&selector) {
                    self.link(folder, path, &place)?;
                } else if dependency.direct.is_some() {
                    return Err(place.refuse(why_not(&dependency.name, &selector)));
                } else if !is_installed {
                    self.looked_up.insert(dependency.name);
                } else if !self.is_member(folder, &alias, &dependency.range) {
                    // npm goes by the last list that has a name.
                    let is_expected = is_own
                        && is_sure
                        && !optional.is_set(&alias)
                        && (self.has_dev || !dev.is_set(&alias));
                    let (name, range) = (dependency.name, dependency.range);
                    if self.wanted.len() == 10 * MAX_DIRECT {
                        return Err(too_many(&place));
                    }
                    self.wanted.push(Wanted {
                        folder: folder.into(),
                        alias,
                        name,
                        range,
                        is_expected,
                        place,
                    });
                }
            }
        }
        Ok(())
    }

    /// A selector of pnpm's or Yarn's as npm would write it, or `None` if it is for the project's own code.
    fn in_npms_terms(&self, alias: &str, selector: String) -> Option<String> {
        match selector.split_once(':').filter(|_| self.manager != Manager::Npm) {
            Some(("workspace" | "link", _)) => None,
            Some(("portal", path)) => Some(format!("file:{path}")),
            // The tool says so if a catalog lacks the name.
            Some(("catalog", name)) => self.settings.range(name, alias).cloned(),
            Some(("patch", _)) => Some(String::new()),
            // Yarn's way to write a plain range.
            Some(("npm", range)) if spec::is_range(range) => Some(range.into()),
            _ => Some(selector),
        }
    }

    /// With npm, the root gets its workspace whatever range it asks for.
    fn is_member(&self, folder: &str, name: &str, range: &str) -> bool {
        self.members.get(name).is_some_and(|version| {
            (folder == self.root && self.manager == Manager::Npm)
                || version.iter().all(|version| versions::satisfies(range, version))
        })
    }

    fn link(&mut self, folder: &str, path: &str, place: &Place) -> Reading<()> {
        let no_project = || {
            place.refuse("a path must be a folder in the workspace that has a package.json; for any other package, name a release in the registry")
        };
        let target = self.workspace.resolve(folder, path).ok_or_else(no_project)?;
        if self.workspace.read(&in_folder(&target, MANIFEST), Size::Manifest)?.is_none() {
            return Err(no_project());
        }
        self.folders.insert(target);
        match self.folders.len() > MAX_FOLDERS + 1 {
            true => Err(place.refuse(&format!(
                "the project links over {MAX_FOLDERS} folders, which is the limit"
            ))),
            false => Ok(()),
        }
    }

    pub fn finish(self, choice: Choice, query: &Query) -> Reading<Project> {
        let (workspace, root) = (self.workspace, self.root);
        let mut notices = Vec::from_iter(choice.notice.clone());
        notices.extend((root != query.folder).then(|| {
            format!(
                "{} is a workspace of {}, so that whole project was installed",
                shown(&query.folder),
                shown(root)
            )
        }));
        let locked = match (&choice.lock, self.manager) {
            (Some(source), Manager::Npm) => Locked::read(source, root)?,
            (Some(source), _) => Locked::skim(source)?,
            (None, _) => Locked::default(),
        };
        let mut direct = IndexMap::new();
        let mut expected = IndexSet::new();
        for wanted in self.wanted {
            let fits = |version: &str| versions::satisfies(&wanted.range, version);
            let pin = match self.manager {
                Manager::Npm => {
                    locked.version(&wanted.folder, &wanted.alias).filter(|version| fits(version))
                }
                _ => locked.lock.only_version(&wanted.name, fits),
            };
            let spec = spec_for(&wanted.name, pin.unwrap_or(&wanted.range))
                .map_err(|why| wanted.place.refuse(why))?;
            if direct.len() == MAX_DIRECT {
                return Err(too_many(&wanted.place));
            }
            direct.entry(spec).or_insert(wanted.place);
            expected.extend(wanted.is_expected.then_some(wanted.name));
        }
        // The operator's installer serves only where it is npm.
        let any_npm = || Tool {
            program: "npm",
            range: "*".into(),
            spec: "npm@>=10".into(),
            shares_runtime: false,
        };
        let tool =
            choice.tool.clone().or_else(|| (!tooling::is_npm(&query.installer)).then(any_npm));
        let provided = tool.map(|tool| tool.provide(&Node, workspace)).transpose()?;
        let (program, tool) = provided.map_or((None, None), |(path, plan)| (Some(path), plan));
        // From its second version, Yarn runs nothing without the lock file that it has installed.
        let needs_new_lock = matches!(self.manager, Manager::Yarn(2..)) && choice.lock.is_none();
        notices.extend(needs_new_lock.then(|| "Yarn needs a yarn.lock, and so writes one".into()));
        let locks = LOCK_FILES.into_iter().filter(|_| !needs_new_lock);
        let kept = locks.chain([MANIFEST, PNPM_WORKSPACE, ".yarnrc.yml"]);
        let plan = Plan {
            expected: expected.into_iter().collect(),
            lock: Arc::new(locked.lock),
            target: Target::Project,
            folder: root.into(),
            own_folders: self.folders.into_iter().collect(),
            kept_files: kept.map(|name| in_folder(root, name)).collect(),
            looked_up: self.looked_up.into_iter().chain(locked.looked_up).collect(),
            steps: vec![choice.step(program, root, self.has_dev, workspace)],
            ..Plan::default()
        };
        Ok(Project {
            plan,
            tool,
            direct: direct.into_iter().collect(),
            notices,
            ..Project::default()
        })
    }
}

fn too_many(place: &Place) -> Stop {
    place.refuse(&format!(
        "the project has over {MAX_DIRECT} direct dependencies, which is the limit"
    ))
}

fn why_not(name: &str, selector: &str) -> &'static str {
    if !spec::is_name(name) {
        "that is not a name that npm accepts"
    } else if pattern!(r"^(workspace|catalog|link|portal|patch):").is_match(selector) {
        "npm does not read that protocol, which is pnpm's or Yarn's; name the project's tool in packageManager"
    } else {
        NOT_IN_THE_REGISTRY
    }
}

/// The spec by which the agent could have asked for `range` of `name`.
fn spec_for(name: &str, range: &str) -> Result<String, &'static str> {
    let range = pattern!(r"\s*(\|\|)\s*|([<>=^~])\s+").replace_all(range, "$1$2");
    // A spec has no way to write `>=1 <2`, so the rules see the name alone.
    if range.is_empty() || (range.contains(char::is_whitespace) && spec::is_range(&range)) {
        return Ok(name.to_owned());
    }
    let spec = format!("{name}@{range}");
    spec::parse(&spec)
        .map_err(|_| "that is not a version, a range or a tag; write one as in ^1.2.3")?;
    Ok(spec)
}

fn check_overrides(overrides: &Object<'_>, depth: usize) -> Reading<()> {
    for name in overrides.keys() {
        match overrides.text(name) {
            Some(selector)
                if !selector.starts_with('$')
                    && local_path(&selector).is_none_or(spec::looks_like_a_tarball)
                    && packument::dependency("any", &selector).direct.is_some() =>
            {
                return Err(overrides.place(name).refuse(NOT_IN_THE_REGISTRY));
            }
            Some(_) => {}
            None if depth == MAX_DEPTH => {
                return Err(overrides.place(name).refuse("its overrides are nested too deeply"));
            }
            None => check_overrides(&overrides.object(name)?, depth + 1)?,
        }
    }
    Ok(())
}
