//! A node project: `package.json`, its workspaces and its lock file.

mod json;
mod lock;

use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};

use self::json::Object;
use self::lock::Locked;
use super::{packument, spec, tooling, versions};
use crate::ecosystems::plan::{Plan, Step};
use crate::ecosystems::project::{
    self, MAX_DIRECT, MAX_FOLDERS, Manifests, NOT_IN_THE_REGISTRY, Place, Project, Query, Reading,
    Size, Source, Stop, Workspace, ancestors, join, shown,
};
use crate::text::pattern;

const MANIFEST: &str = "package.json";
/// In the order that npm prefers them.
const LOCK_FILES: [&str; 2] = ["npm-shrinkwrap.json", "package-lock.json"];
const UNREAD: [&str; 5] =
    ["yarn.lock", "pnpm-lock.yaml", "pnpm-workspace.yaml", "bun.lock", "bun.lockb"];
/// Each list, and whether what it names is sure to be installed.
const FIELDS: [(&str, bool); 4] = [
    ("dependencies", true),
    ("devDependencies", true),
    ("optionalDependencies", false),
    ("peerDependencies", false),
];
const MAX_DEPTH: usize = 64;

pub(super) struct NodeManifests;

impl Manifests for NodeManifests {
    fn markers(&self) -> &'static [&'static str] {
        &[MANIFEST]
    }

    fn claims(&self, filename: &str) -> bool {
        filename == MANIFEST || LOCK_FILES.contains(&filename) || UNREAD.contains(&filename)
    }

    fn read(&self, query: &Query, workspace: &Workspace) -> Reading<Project> {
        if !tooling::is_npm(&query.installer) {
            return Err(Stop::invalid(
                "a node project is installed only by npm, which package_installers.node does not run; use install_packages, or tell the operator",
            ));
        } else if let Some(group) = query.groups.iter().find(|group| *group != "dev") {
            return Err(project::unknown_group(group, ["dev"].into_iter()));
        }
        let above =
            ancestors(&query.folder).map(|folder| (in_folder(folder, MANIFEST), Size::Manifest));
        workspace.want(above.chain(files_of_root(&query.folder)))?;
        let (root, members) = find_root(&query.folder, workspace)?;
        let manifests = members.iter().map(|folder| (in_folder(folder, MANIFEST), Size::Manifest));
        workspace.want(manifests.chain(files_of_root(root)))?;

        let mut reader = Reader::new(workspace, root, members, !query.groups.is_empty())?;
        reader.read_manifests()?;
        reader.finish(&query.folder)
    }
}

fn in_folder(folder: &str, name: &str) -> String {
    join(folder, name).unwrap_or_default()
}

fn files_of_root(root: &str) -> impl Iterator<Item = (String, Size)> {
    let locks = LOCK_FILES.map(|name| (in_folder(root, name), Size::Lock));
    locks.into_iter().chain(UNREAD.map(|name| (in_folder(root, name), Size::Unread)))
}

/// The folder that npm would install in, and its workspaces.
fn find_root<'a>(folder: &'a str, workspace: &Workspace) -> Reading<(&'a str, Vec<String>)> {
    let members_of = |root: &str| {
        let source = workspace.require(&in_folder(root, MANIFEST), Size::Manifest)?;
        let manifest = Object::parse(&source)?;
        let patterns = match manifest.object("workspaces") {
            Ok(yarn_style) => yarn_style.strings("packages")?,
            Err(_) => manifest.strings("workspaces")?,
        };
        workspace.folders(root, &patterns, MANIFEST)
    };
    for above in ancestors(folder).skip(1) {
        match members_of(above) {
            Ok(members) if members.iter().any(|member| member == folder) => {
                return Ok((above, members));
            }
            Err(needs @ Stop::Needs(_)) => return Err(needs),
            // npm too passes over a manifest further up that it cannot read.
            _ => {}
        }
    }
    Ok((folder, members_of(folder)?))
}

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

struct Reader<'a> {
    workspace: &'a Workspace,
    root: &'a str,
    has_dev: bool,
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
    fn new(
        workspace: &'a Workspace,
        root: &'a str,
        folders: Vec<String>,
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
        Ok(Self {
            workspace,
            root,
            has_dev,
            own: folders.len(),
            folders,
            members,
            wanted: Vec::new(),
            looked_up: IndexSet::new(),
        })
    }

    fn read_manifests(&mut self) -> Reading<()> {
        let mut next = 0;
        while let Some(folder) = self.folders.get_index(next).cloned() {
            let rest = self.folders.iter().skip(next);
            self.workspace
                .want(rest.map(|folder| (in_folder(folder, MANIFEST), Size::Manifest)))?;
            let source = self.workspace.require(&in_folder(&folder, MANIFEST), Size::Manifest)?;
            self.read_manifest(&folder, &source, next < self.own)?;
            next += 1;
        }
        Ok(())
    }

    fn read_manifest(&mut self, folder: &str, source: &Arc<Source>, is_own: bool) -> Reading<()> {
        let manifest = Object::parse(source)?;
        check_overrides(&manifest.object("overrides")?, 0)?;
        let dev = manifest.object("devDependencies")?;
        let (optional, peers) =
            (manifest.object("optionalDependencies")?, manifest.object("peerDependenciesMeta")?);
        for (field, is_sure) in FIELDS {
            for (alias, selector, place) in manifest.object(field)?.texts()? {
                let is_installed = match field {
                    "devDependencies" => self.has_dev,
                    "peerDependencies" => !peers.object(&alias)?.is_set("optional"),
                    _ => true,
                };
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

    /// The root gets its workspace whatever range it asks for.
    fn is_member(&self, folder: &str, name: &str, range: &str) -> bool {
        self.members.get(name).is_some_and(|version| {
            folder == self.root || version.iter().all(|version| versions::satisfies(range, version))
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

    fn finish(self, asked: &str) -> Reading<Project> {
        let (workspace, root) = (self.workspace, self.root);
        let mut source = None;
        for name in LOCK_FILES.iter().rev() {
            source = workspace.read(&in_folder(root, name), Size::Lock)?.or(source);
        }
        let manifest = workspace.require(&in_folder(root, MANIFEST), Size::Manifest)?;
        let used = shown(&source.as_ref().unwrap_or(&manifest).path);
        let mut notices = project::unread_notices(workspace, root, &UNREAD, &used)?;
        notices.extend((root != asked).then(|| {
            format!("{} is a workspace of {}, so that whole project was installed, with its modules beside it", shown(asked), shown(&manifest.path))
        }));
        let locked =
            source.map(|source| Locked::read(&source, root)).transpose()?.unwrap_or_default();

        let (mut direct, mut expected) = (IndexMap::new(), IndexSet::new());
        for wanted in self.wanted {
            let pin = locked
                .version(&wanted.folder, &wanted.alias)
                .filter(|version| versions::satisfies(&wanted.range, version));
            let spec = spec_for(&wanted.name, pin.unwrap_or(&wanted.range))
                .map_err(|why| wanted.place.refuse(why))?;
            if direct.len() == MAX_DIRECT {
                return Err(too_many(&wanted.place));
            }
            direct.entry(spec).or_insert(wanted.place);
            expected.extend(wanted.is_expected.then_some(wanted.name));
        }
        let prefix = format!("--prefix={}", workspace.absolute(root));
        let arguments = [
            prefix.as_str(),
            if self.has_dev { "--include=dev" } else { "--omit=dev" },
            "--no-save",
            "--package-lock=true",
            "--install-links=false",
            "--global=false",
        ];
        // npm reads the files for itself, so in case it finds a repository that was not seen here, it has no git.
        let variables =
            ["npm_config_git", "NPM_CONFIG_GIT"].map(|name| (name.into(), "false".into())).into();
        let plan = Plan {
            expected: expected.into_iter().collect(),
            lock: Arc::new(locked.lock),
            folder: root.into(),
            own_folders: self.folders.into_iter().collect(),
            looked_up: self.looked_up.into_iter().chain(locked.looked_up).collect(),
            steps: vec![Step { variables, ..Step::new(arguments) }],
            ..Plan::default()
        };
        Ok(Project { plan, direct: direct.into_iter().collect(), notices, is_partial: false })
    }
}

fn too_many(place: &Place) -> Stop {
    place.refuse(&format!(
        "the project has over {MAX_DIRECT} direct dependencies, which is the limit"
    ))
}

/// The folder that `selector` links to, if it is a path.
fn local_path(selector: &str) -> Option<&str> {
    let is_path =
        pattern!(r"^(file:|\.\.?(/|$)|/)").is_match(selector) && !selector.contains("://");
    is_path.then(|| selector.trim_start_matches("file:"))
}

fn why_not(name: &str, selector: &str) -> &'static str {
    if !spec::is_name(name) {
        "that is not a name that npm accepts"
    } else if pattern!(r"^(workspace|catalog|link|portal|patch):").is_match(selector) {
        "npm does not read that protocol, which is pnpm's or Yarn's; write a version range, or * for a workspace"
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
