//! Makes a project's own folders importable, so that later edits show.
//!
//! Most builds would only write a path and some metadata, and fetch a backend to do it. For those, a wheel
//! with the same contents is made here.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::collect::{Collector, Entry};
use super::in_folder;
use super::pyproject::Pyproject;
use super::requirement::Requirement;
use crate::ecosystems::plan::Step;
use crate::ecosystems::project::{Kind, Reading, Size, Workspace};
use crate::ecosystems::python::wheel;
use crate::text::pattern;

pub(super) fn steps(collector: &Collector<'_>) -> Reading<Vec<Step>> {
    let workspace = collector.workspace;
    let projects = Vec::from_iter(
        collector
            .locals
            .values()
            .map(|local| local.project.as_ref())
            .filter(|project| !project.is_built),
    );
    let paths = projects.iter().flat_map(|project| {
        layouts(project).map(|(_, path)| path).chain([in_folder(&project.folder, "src")])
    });
    workspace.want(paths.map(|path| (path, Size::Unread)))?;
    let (mut steps, mut links) = (Vec::new(), link_step());
    for project in projects {
        let usual = layouts(project)
            .find(|(_, path)| matches!(workspace.has(path), Ok(true)))
            .map(|(root, _)| root);
        let needs_build = project.has_real_build || (project.has_backend && usual.is_none());
        let source = Some(in_folder(&project.folder, "src"))
            .filter(|path| matches!(workspace.kind(path), Ok(Kind::Folder)));
        let roots = usual.map_or_else(
            || Vec::from_iter(source.into_iter().chain([project.folder.clone()])),
            |root| vec![root],
        );
        if !needs_build {
            add_link(&mut links, project, &roots, collector)?;
            continue;
        }
        let mut link = link_step();
        add_link(&mut link, project, &roots, collector)?;
        let notice = format!(
            "{} could not be built, so its folder was put on Python's path, without what a build would generate or compile",
            project.place
        );
        steps.push(Step { fallback: Some((notice, Box::new(link))), ..build(collector, project) });
    }
    steps.extend((!links.documents.is_empty()).then_some(links));
    Ok(steps)
}

/// The step that installs `project` by its own build backend.
pub(super) fn build(collector: &Collector<'_>, project: &Pyproject) -> Step {
    let named = project.build_requires.clone().unwrap_or_else(|| vec!["setuptools".into()]);
    let parse =
        |line: &String| Requirement::parse(line, &project.place, collector.platform).ok()?;
    let mut tools = Vec::new();
    for tool in named.iter().filter_map(parse) {
        tools.push(tool.spec());
        // These backends ask for one more once they run.
        tools.extend(match tool.name.as_str() {
            "setuptools" => Some("wheel".into()),
            "hatchling" => Some("editables".into()),
            _ => None,
        });
    }
    let variables = [("PYTHONSAFEPATH", ""), ("PIP_USE_PEP517", "1")];
    Step {
        variables: variables.map(|(name, value)| (name.into(), value.into())).into(),
        tools,
        ..Step::new(["--no-deps", "--editable", &url(collector.workspace, &project.folder)])
    }
}

fn url(workspace: &Workspace, folder: &str) -> String {
    url::Url::from_file_path(workspace.absolute(folder)).map(String::from).unwrap_or_default()
}

/// Where the module that is named as the project is by custom: the folder to import from, and its path.
fn layouts(project: &Pyproject) -> impl Iterator<Item = (String, String)> {
    let module = project.name.as_deref().unwrap_or("project").replace('-', "_");
    let roots = [in_folder(&project.folder, "src"), project.folder.clone()];
    roots.into_iter().flat_map(move |root| {
        [format!("{module}/__init__.py"), format!("{module}.py")]
            .map(|name| (root.clone(), in_folder(&root, &name)))
    })
}

fn link_step() -> Step {
    Step::new(["--no-deps", "--force-reinstall"])
}

/// Has `step` install a wheel that puts `roots` on the path, from a page that the gateway serves for it.
fn add_link(
    step: &mut Step,
    project: &Pyproject,
    roots: &[String],
    collector: &Collector<'_>,
) -> Reading<()> {
    let (workspace, name) = (collector.workspace, project.name.as_deref().unwrap_or("project"));
    let version = project
        .version
        .as_deref()
        .filter(|version| version.len() < 64)
        .and_then(|version| version.parse::<pep440_rs::Version>().ok());
    let version = version.map_or("0".into(), |version| version.to_string());
    let mut requires = Vec::new();
    for entry in project.extras.get("").into_iter().flatten() {
        if let Entry::Line(line, place) = entry {
            requires.extend(
                Requirement::parse(line, place, collector.platform)?.map(|wanted| wanted.spec()),
            );
        }
    }
    let mut entry_points = String::new();
    for (group, points) in project.entry_points.iter().filter(|(_, points)| !points.is_empty()) {
        let is_plain = |text: &str| pattern!(r"^\w[\w .:\[\],-]*$").is_match(text);
        if !is_plain(group)
            || !points
                .iter()
                .all(|(name, target)| !name.contains(['/', '=', '\n', '\r']) && is_plain(target))
        {
            return Err(project
                .place
                .refuse("a script or an entry point is written name = \"module:function\""));
        }
        let _ = writeln!(entry_points, "[{group}]");
        entry_points.extend(points.iter().map(|(name, target)| format!("{name} = {target}\n")));
    }
    let origin =
        serde_json::json!({"url": url(workspace, &project.folder), "dir_info": {"editable": true}});
    let path_file = (
        format!("_{}.pth", name.replace('-', "_")),
        String::from_iter(roots.iter().map(|root| workspace.absolute(root) + "\n")),
    );
    let info = BTreeMap::from([
        ("entry_points.txt", entry_points),
        ("direct_url.json", origin.to_string()),
    ]);
    let (filename, content) = wheel::make(name, &version, &requires, path_file, info)
        .map_err(|error| project.place.refuse(&error.to_string()))?;
    step.documents.insert(
        format!("/simple/{name}/"),
        format!("<!DOCTYPE html>\n<a href=\"{filename}\">{filename}</a>").into(),
    );
    step.documents.insert(format!("/simple/{name}/{filename}"), content);
    step.arguments.push(format!("{name}=={version}"));
    Ok(())
}
