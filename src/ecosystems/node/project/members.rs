//! A project's root and its workspaces, from `package.json` or from pnpm's own file.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::json::Object;
use super::{MANIFEST, PNPM_WORKSPACE, in_folder};
use crate::ecosystems::project::{Reading, Size, Stop, Workspace, ancestors};

/// The range of each name.
type Catalog = BTreeMap<String, String>;

/// `pnpm-workspace.yaml`, or Yarn's `.yarnrc.yml`, which has catalogs in the same form.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Settings {
    packages: Option<Vec<String>>,
    catalog: Option<Catalog>,
    catalogs: Option<BTreeMap<String, Catalog>>,
}

impl Settings {
    pub fn read(path: &str, workspace: &Workspace) -> Reading<Option<Self>> {
        let Some(source) = workspace.read(path, Size::Manifest)? else { return Ok(None) };
        match serde_saphyr::from_str::<Option<Self>>(&source.text) {
            Ok(settings) => Ok(Some(settings.unwrap_or_default())),
            // The parser's own words quote the file, which may hold a token.
            Err(error) => {
                let line = error.location().map(|place| format!(" near line {}", place.line()));
                Err(source.whole().refuse(&format!(
                    "it cannot be read as YAML{}; mend the file",
                    line.unwrap_or_default()
                )))
            }
        }
    }

    /// The range that `catalog:name` gives `package`.
    pub fn range(&self, name: &str, package: &str) -> Option<&String> {
        let name = if name.is_empty() { "default" } else { name };
        let named = self.catalogs.as_ref().and_then(|catalogs| catalogs.get(name));
        named.or(self.catalog.as_ref().filter(|_| name == "default"))?.get(package)
    }
}

/// The folder that the project at `folder` is installed in, and its workspaces.
pub(super) fn find_root<'a>(
    folder: &'a str,
    workspace: &Workspace,
) -> Reading<(&'a str, Vec<String>)> {
    let files =
        |folder| [MANIFEST, PNPM_WORKSPACE].map(|name| (in_folder(folder, name), Size::Manifest));
    workspace.want(ancestors(folder).flat_map(files))?;
    for above in ancestors(folder).skip(1) {
        match members_of(above, workspace) {
            Ok(members) if members.iter().any(|member| member == folder) => {
                return Ok((above, members));
            }
            Err(needs @ Stop::Needs(_)) => return Err(needs),
            // npm too passes over a manifest further up that it cannot read.
            _ => {}
        }
    }
    Ok((folder, members_of(folder, workspace)?))
}

fn members_of(root: &str, workspace: &Workspace) -> Reading<Vec<String>> {
    let of_pnpm = Settings::read(&in_folder(root, PNPM_WORKSPACE), workspace)?;
    let patterns = match of_pnpm.and_then(|settings| settings.packages) {
        Some(patterns) => patterns,
        None => {
            let source = workspace.require(&in_folder(root, MANIFEST), Size::Manifest)?;
            let manifest = Object::parse(&source)?;
            match manifest.object("workspaces") {
                Ok(yarn_style) => yarn_style.strings("packages")?,
                Err(_) => manifest.strings("workspaces")?,
            }
        }
    };
    let mut members = workspace.folders(root, &patterns, MANIFEST)?;
    members.retain(|member| member != root);
    Ok(members)
}
