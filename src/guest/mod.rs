//! The Python package that runs inside sandboxes, and how one of its programs is sent there.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use moka::sync::Cache;

use crate::text::pattern;

const PACKAGE: &str = "ak_guest";
const LOADER: &str = include_str!("ak_guest/loader.py");

macro_rules! modules {
    ($($name:ident)*) => {
        &[$((stringify!($name), include_str!(concat!("ak_guest/", stringify!($name), ".py")))),*]
    };
}

/// Each module's name and source.
const MODULES: &[(&str, &str)] = modules!(
    background blocks bubblewrap_init carried cell clean_up conda_exposure conda_install conda_places conda_records conda_scripts conda_survey
    descendants disk folders forked frames handover install_files install_turn
    interpreter job_files job_supervisor job_watch journal libc link local_environment main_module node_packages
    node_runtime node_settings node_survey own_modules packages packs places project_files python_build python_bytecode python_compiler
    python_early_bytecode python_environment python_folders python_import_order python_journal python_locks python_runtime python_state python_survey recall recording relay rich_display runner script server
    setup_files shims sockets spare_room spawn staging starvation streams support surroundings system toolbox
);

/// One of the package's modules that has a `main`, by its name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GuestProgram(pub &'static str);

impl GuestProgram {
    /// Python source that runs it.
    pub fn source(self) -> String {
        self.called_with("")
    }

    /// The same, where `arguments` is the source of those of its `main`.
    pub fn called_with(self, arguments: &str) -> String {
        static BUNDLES: LazyLock<BTreeMap<&str, String>> = LazyLock::new(|| {
            let programs = MODULES.iter().filter(|(_, source)| source.contains("\ndef main("));
            programs.map(|(name, _)| (*name, bundle(name, with_imports(name)))).collect()
        });
        format!("{}.main({arguments})", BUNDLES.get(self.0).map_or("", String::as_str))
    }

    /// The full name of its module.
    pub fn module(self) -> String {
        format!("{PACKAGE}.{}", self.0)
    }

    /// Python source that imports it in a process that runs `running`.
    pub fn imported_beside(self, running: Self) -> String {
        static BUNDLES: LazyLock<Cache<(&str, &str), String>> = LazyLock::new(|| Cache::new(64));
        BUNDLES.get_with((self.0, running.0), || {
            let (mut modules, present) = (with_imports(self.0), with_imports(running.0));
            modules.retain(|name, _| !present.contains_key(name));
            bundle(self.0, modules)
        })
    }
}

/// `text` as a Python string. A JSON one is that too.
pub fn literal(text: &str) -> String {
    serde_json::json!(text).to_string()
}

/// Module `name`, and all of the package that it imports at any depth.
fn with_imports(name: &'static str) -> BTreeMap<&'static str, &'static str> {
    let mut found = BTreeMap::new();
    let mut wanted = vec![name];
    while let Some(name) = wanted.pop() {
        let source =
            MODULES.iter().find(|(known, _)| *known == name).map_or("", |(_, source)| source);
        if found.insert(name, source).is_none() {
            let imports =
                pattern!(r"from ak_guest(?:\.(\w+)| import ([\w, ]+))").captures_iter(source);
            wanted.extend(imports.flat_map(|import| import.extract::<1>().1[0].split(", ")));
        }
    }
    found
}

/// The loader, and its call for `program`. Comments are left out, since a cluster takes little in one argument.
fn bundle(program: &str, modules: BTreeMap<&str, &str>) -> String {
    let bare = |source: &str| pattern!(r"(?m)^ *#.*\n").replace_all(source, "").into_owned();
    let modules = modules
        .into_iter()
        .map(|(name, source)| format!("('{PACKAGE}.{name}', {}),", literal(&bare(source))));
    format!(
        "{}\nload((('{PACKAGE}', ''),{}), '{PACKAGE}.{program}')",
        bare(LOADER),
        String::from_iter(modules)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_of_the_package_is_listed() {
        let folder =
            std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/guest/ak_guest")).unwrap();
        let files = folder.filter_map(|file| {
            Some(file.unwrap().file_name().to_str()?.strip_suffix(".py")?.to_owned())
        });
        let mut files =
            Vec::from_iter(files.filter(|name| !["__init__", "loader"].contains(&name.as_str())));
        files.sort();

        assert_eq!(files, Vec::from_iter(MODULES.iter().map(|(name, _)| *name)));
    }

    #[test]
    fn a_program_is_sent_with_only_what_it_imports() {
        assert_eq!(
            Vec::from_iter(with_imports("link").into_keys()),
            ["frames", "link", "relay", "setup_files", "sockets", "system"]
        );
    }
}
