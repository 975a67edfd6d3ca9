//! Which tool a node project belongs to, and the command line with which that installs it.

use std::sync::Arc;

use super::json::Object;
use super::{PNPM_WORKSPACE, in_folder};
use crate::ecosystems::plan::{Fallback, Step};
use crate::ecosystems::project::{self, Query, Reading, Size, Source, Tool, Workspace};
use crate::text::pattern;

const SHRINKWRAP: &str = "npm-shrinkwrap.json";
/// In the order that they are preferred, where `packageManager` does not say.
pub(super) const LOCK_FILES: [&str; 4] =
    [SHRINKWRAP, "package-lock.json", "pnpm-lock.yaml", "yarn.lock"];
const UNSUPPORTED_LOCK_FILES: [&str; 2] = ["bun.lock", "bun.lockb"];
const YARN_SETTINGS: &str = ".yarnrc.yml";

/// What installs a project.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Manager {
    Npm,
    Pnpm,
    /// With its major version.
    Yarn(u32),
}

/// A project's tool, and its lock file.
pub(super) struct Choice {
    pub manager: Manager,
    pub tool: Option<Tool>,
    pub lock: Option<Arc<Source>>,
    pub notice: Option<String>,
}

fn tool_of_lock(path: &str) -> &'static str {
    match path.rsplit('/').next() {
        Some("pnpm-lock.yaml") => "pnpm",
        Some("yarn.lock") => "yarn",
        _ => "npm",
    }
}

fn major(version: &str) -> Option<u32> {
    pattern!(r"\d+").find(version)?.as_str().parse().ok()
}

impl Choice {
    /// For the project in `root`.
    pub fn of(root: &str, query: &Query, workspace: &Workspace) -> Reading<Self> {
        match workspace.read(&in_folder(root, super::MANIFEST), Size::Manifest)? {
            Some(source) => Self::new(root, &Object::parse(&source)?, query, workspace),
            None => {
                let source = workspace.require(&in_folder(root, PNPM_WORKSPACE), Size::Manifest)?;
                Self::new(root, &Object::empty(&source), query, workspace)
            }
        }
    }

    /// The step with which `program` adds `specs` to the manifest in `folder`.
    pub fn adding(&self, program: String, folder: &str, specs: &[String]) -> Step {
        let options: &[&str] = match self.manager {
            Manager::Pnpm => &["--reporter=append-only", "--ignore-workspace-root-check"],
            Manager::Yarn(..=1) => {
                &["--non-interactive", "--no-progress", "--ignore-workspace-root-check"]
            }
            _ => &[],
        };
        let arguments =
            ["add"].iter().chain(options).copied().chain(specs.iter().map(String::as_str));
        Step {
            program: Some(program),
            folder: folder.into(),
            without_scripts: self.manager.without_scripts(),
            ..Step::new(arguments).with([("CI", "true")])
        }
    }

    fn new(
        root: &str,
        manifest: &Object<'_>,
        query: &Query,
        workspace: &Workspace,
    ) -> Reading<Self> {
        let mut locks = workspace.present(root, &LOCK_FILES)?;
        let pinned = manifest.text("packageManager").unwrap_or_default();
        // What follows a plus is the hash of Corepack's download.
        let pinned =
            pattern!(r"^(npm|pnpm|yarn)@([^+]+)").captures(&pinned).map(|found| found.extract().1);
        let named = query.filename.as_deref().filter(|name| LOCK_FILES.contains(name));
        let by_settings = workspace.present(root, &[PNPM_WORKSPACE, YARN_SETTINGS])?;
        let by_settings = by_settings
            .first()
            .map(|path| if path.ends_with(PNPM_WORKSPACE) { "pnpm" } else { "yarn" });
        let name = (named.map(tool_of_lock).or(pinned.map(|[name, _]| name)))
            .or(locks.first().map(|path| tool_of_lock(path)))
            .or(by_settings)
            .unwrap_or("npm");
        let version = pinned.filter(|[own, _]| *own == name).map(|[_, version]| version);
        let path = locks.iter().find(|path| tool_of_lock(path) == name);
        let lock = path.map(|path| workspace.require(path, Size::Lock)).transpose()?;
        let (manager, tool) = match name {
            "pnpm" => (Manager::Pnpm, Some(pnpm(version, manifest, lock.as_deref())?)),
            "yarn" => yarn(version, lock.as_deref(), root, workspace)?,
            // npm 12 passes over a shrinkwrap.
            _ if path.is_some_and(|path| path.ends_with(SHRINKWRAP)) => {
                (Manager::Npm, Some(tool("npm", "npm", "<12")))
            }
            _ => (Manager::Npm, None),
        };
        let used = path.cloned().unwrap_or_else(|| in_folder(root, super::MANIFEST));
        locks.extend(workspace.present(root, &UNSUPPORTED_LOCK_FILES)?);
        Ok(Self { manager, tool, lock, notice: project::unused_notice(&locks, &used) })
    }

    /// `program` is its tool's path, or `None` for the operator's npm.
    pub fn step(
        &self,
        program: Option<String>,
        root: &str,
        has_dev: bool,
        workspace: &Workspace,
    ) -> Step {
        let prefix = format!("--prefix={}", workspace.absolute(root));
        let (mut arguments, frozen) = match self.manager {
            Manager::Npm => {
                let dev = if has_dev { "--include=dev" } else { "--omit=dev" };
                let fixed =
                    ["--no-save", "--package-lock=true", "--install-links=false", "--global=false"];
                ([&[prefix.as_str(), dev][..], &fixed].concat(), None)
            }
            Manager::Pnpm => {
                let fixed =
                    ["--reporter=append-only"].into_iter().chain((!has_dev).then_some("--prod"));
                (
                    fixed.collect(),
                    Some([
                        "--frozen-lockfile",
                        "--no-frozen-lockfile",
                        "ERR_PNPM_OUTDATED_LOCKFILE",
                    ]),
                )
            }
            Manager::Yarn(..=1) => {
                let dev = if has_dev { "--production=false" } else { "--production=true" };
                let fixed = vec!["--non-interactive", "--no-progress", dev];
                (
                    fixed,
                    Some(["--frozen-lockfile", "--pure-lockfile", "lockfile needs to be updated"]),
                )
            }
            // It would not run with a lock file that is out of date, so it has no way to do without.
            Manager::Yarn(_) => {
                (vec![if self.lock.is_some() { "--immutable" } else { "--no-immutable" }], None)
            }
        };
        arguments.splice(..0, program.is_some().then_some("install"));
        let step = |option: Option<&str>| Step {
            program: program.clone(),
            folder: root.into(),
            without_scripts: self.manager.without_scripts(),
            // pnpm would ask before it replaces a node_modules that another tool made.
            ..Step::new(arguments.iter().copied().chain(option)).with([("CI", "true")])
        };
        match (frozen, &self.lock) {
            (Some([frozen, thawed, sign]), Some(lock)) => {
                let notice = project::outdated_notice(&lock.path);
                let fallback = Fallback { sign, notice, step: step(Some(thawed)) };
                Step { fallback: Some(Box::new(fallback)), ..step(Some(frozen)) }
            }
            (frozen, _) => step(frozen.map(|[_, thawed, _]| thawed)),
        }
    }
}

impl Manager {
    /// The option that keeps install scripts off, whatever the project's own settings say.
    fn without_scripts(self) -> Option<&'static str> {
        match self {
            Self::Npm => None,
            Self::Pnpm | Self::Yarn(..=1) => Some("--ignore-scripts"),
            Self::Yarn(2) => Some("--skip-builds"),
            Self::Yarn(_) => Some("--mode=skip-build"),
        }
    }
}

fn tool(program: &'static str, package: &str, range: &str) -> Tool {
    Tool { program, range: range.into(), spec: format!("{package}@{range}"), shares_runtime: false }
}

fn pnpm(version: Option<&str>, manifest: &Object<'_>, lock: Option<&Source>) -> Reading<Tool> {
    let format =
        lock.and_then(|lock| pattern!(r"(?m)^lockfileVersion: \W?(\d+\.\d)").captures(&lock.text));
    let engine = manifest.object("engines")?.text("pnpm").filter(|range| !range.contains(' '));
    let by_lock = match format.map(|found| found.extract().1) {
        Some(["5.3"]) => Some("6"),
        Some(["5.4"]) => Some("7"),
        Some(["6.0" | "6.1"]) => Some("8"),
        // pnpm 11 no longer reads its settings there.
        _ if manifest.is_set("pnpm")
            && engine.as_ref().is_none_or(|range| range.starts_with('>')) =>
        {
            Some("9||10")
        }
        _ => None,
    };
    Ok(tool("pnpm", "pnpm", version.or(by_lock).or(engine.as_deref()).unwrap_or(">=9")))
}

fn yarn(
    version: Option<&str>,
    lock: Option<&Source>,
    root: &str,
    workspace: &Workspace,
) -> Reading<(Manager, Option<Tool>)> {
    let settings = workspace.read(&in_folder(root, YARN_SETTINGS), Size::Manifest)?;
    let own_copy =
        settings.as_ref().and_then(|settings| pattern!(r"(?m)^yarnPath:.*").find(&settings.text));
    let format =
        lock.and_then(|lock| pattern!(r"(?m)^__metadata:\s+version: \d+").find(&lock.text));
    let by_lock = match format.and_then(|found| major(found.as_str())) {
        Some(..=4) => 2,
        Some(5 | 6) => 3,
        Some(_) => 4,
        None if settings.is_some() && lock.is_none() => 4,
        None => 1,
    };
    let series = version.or(own_copy.map(|line| line.as_str())).and_then(major).unwrap_or(by_lock);
    let range = version.map_or(series.to_string(), String::from);
    let tool = match series {
        // Any Yarn hands over to the copy that a project has checked in.
        _ if own_copy.is_some() => Tool { range: "*".into(), ..tool("yarn", "yarn", "1") },
        ..=1 => tool("yarn", "yarn", &range),
        _ => tool("yarn", "@yarnpkg/cli-dist", &range),
    };
    Ok((Manager::Yarn(series), Some(tool)))
}
