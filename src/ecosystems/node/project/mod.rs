//! A node project: `package.json`, its workspaces and its lock file, as far as the guard needs them.

mod json;
mod lock;
mod manager;
mod members;
mod reader;
mod runtime;

use std::sync::Arc;

use self::lock::Locked;
use self::manager::{Choice, LOCK_FILES, Manager};
use self::reader::Reader;
use crate::ecosystems::plan::{Plan, Target};
use crate::ecosystems::project::{
    Groups, Manifests, Project, Query, Reading, Runtime, Size, Stop, Workspace, join,
};
use crate::text::pattern;

const MANIFEST: &str = "package.json";
const PNPM_WORKSPACE: &str = "pnpm-workspace.yaml";
const DEV: &str = "dev";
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
        &[MANIFEST, PNPM_WORKSPACE]
    }

    fn claims(&self, filename: &str) -> bool {
        self.markers().contains(&filename) || LOCK_FILES.contains(&filename)
    }

    fn addition(
        &self,
        query: &Query,
        specs: &[String],
        workspace: &Workspace,
    ) -> Reading<Option<Project>> {
        if !super::tooling::is_npm(&query.installer)
            || !workspace.has(&in_folder(&query.folder, MANIFEST))?
        {
            return Ok(None);
        }
        let found = members::find_root(&query.folder, workspace)
            .and_then(|(root, members)| Ok((root, members, Choice::of(root, query, workspace)?)));
        let (root, members, choice) = match found {
            // What is wrong with a manifest is npm's to report.
            Err(Stop::Refused(_)) => return Ok(None),
            found => found?,
        };
        let Some(tool) = choice.tool.as_ref().filter(|_| choice.manager != Manager::Npm) else {
            return Ok(None);
        };
        let (program, tool) = tool.provide(&super::Node, workspace)?;
        let plan = Plan {
            lock: Arc::new(
                choice.lock.as_ref().map(Locked::skim).transpose()?.unwrap_or_default().lock,
            ),
            target: Target::Project,
            folder: root.into(),
            own_folders: [root.to_owned()].into_iter().chain(members).collect(),
            steps: vec![choice.adding(program, &query.folder, specs)],
            ..Plan::default()
        };
        Ok(Some(Project { plan, tool, ..Project::default() }))
    }

    fn runtime(&self, query: &Query, workspace: &Workspace) -> Reading<Option<Runtime>> {
        runtime::asked_for(members::find_root(&query.folder, workspace)?.0, workspace)
    }

    fn read(&self, query: &Query, workspace: &Workspace) -> Reading<Project> {
        let (root, members) = members::find_root(&query.folder, workspace)?;
        workspace
            .want(members.iter().map(|folder| (in_folder(folder, MANIFEST), Size::Manifest)))?;
        let choice = Choice::of(root, query, workspace)?;
        let groups = Groups::choose(&query.groups, &[DEV.into()], &[DEV.into()])?;
        // From its second version, Yarn cannot leave them out.
        let has_dev = groups.chosen.contains(DEV) || matches!(choice.manager, Manager::Yarn(2..));
        let mut reader = Reader::new(workspace, root, members, choice.manager, has_dev)?;
        reader.read_manifests()?;
        let left_out = groups.notice(|_| false).filter(|_| reader.has_left_out_dev);
        Ok(Project { left_out, ..reader.finish(choice, query)? })
    }
}

fn in_folder(folder: &str, name: &str) -> String {
    join(folder, name).unwrap_or_default()
}

/// The folder that `selector` links to, if it is a path.
fn local_path(selector: &str) -> Option<&str> {
    let is_path =
        pattern!(r"^(file:|\.\.?(/|$)|/)").is_match(selector) && !selector.contains("://");
    is_path.then(|| selector.trim_start_matches("file:"))
}
