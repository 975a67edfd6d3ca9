//! A project's own tool: the image's copy, or one that is fetched.

use sha2::{Digest, Sha256};

use super::{Reading, Stop, Workspace};
use crate::ecosystems::Ecosystem;
use crate::ecosystems::plan::{Plan, Step, Target};
use crate::ecosystems::system::RUNTIME;
use crate::text;

/// The tool that a project needs.
#[derive(Debug, Clone)]
pub struct Tool {
    /// The name of its program.
    pub program: &'static str,
    /// The versions that will do.
    pub range: String,
    /// What to fetch, if the image has none of those.
    pub spec: String,
    /// Whether part of it runs on the project's runtime, so that a project with one of its own needs a release for that.
    pub shares_runtime: bool,
}

impl Tool {
    /// The path of the program, and the install that must come first to put it there.
    pub fn provide(
        &self,
        ecosystem: &dyn Ecosystem,
        workspace: &Workspace,
    ) -> Reading<(String, Option<Plan>)> {
        if ecosystem.parse_spec(&self.spec).is_err() {
            return Err(Stop::invalid(format!(
                "the project asks for {}, which is not a release in the registry; name a version",
                text::name(&self.spec)
            )));
        }
        let runtime = match self.shares_runtime {
            true => workspace.survey()?.platform.get(RUNTIME).map(String::as_str),
            false => None,
        };
        let fits = |version: &str| {
            runtime.is_none() && ecosystem.protocol().satisfies(&self.range, version)
        };
        if let Some((path, _)) =
            workspace.program(self.program)?.filter(|(_, version)| fits(version))
        {
            return Ok((path.clone(), None));
        }
        let digest =
            hex::encode(Sha256::digest([&self.spec, runtime.unwrap_or_default()].concat()));
        let own = &workspace.own_folder;
        let folder =
            format!("{own}/tools-1/{}-{}", self.program, digest.get(..12).unwrap_or_default());
        let path = format!("{folder}/bin/{}", self.program);
        let plan = Plan {
            specs: vec![self.spec.clone()],
            runtime: runtime.map(String::from),
            target: Target::Tool(self.program),
            steps: vec![Step { folder: folder.clone(), ..Step::new([&self.spec]) }],
            folder,
            ..Plan::default()
        };
        Ok((path, Some(plan)))
    }
}
