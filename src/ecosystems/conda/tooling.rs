//! micromamba, which is fetched from the channel for each install. `conda_install.py` runs it.

use std::io::{self, Write};

use serde_json::json;
use url::Url;

use super::{archive, common_names, repodata, spec};
use crate::ecosystems::Digest;
use crate::ecosystems::registry::Content;
use crate::ecosystems::tooling::{
    CERTIFICATE, FetchedInstaller, INSTALLER_PATH, Sample, SandboxInventory, Tooling,
};
use crate::guest::GuestProgram;

pub(super) const PACKAGE: &str = "micromamba";

/// Their scripts register plug-ins, build caches, or set the variables by which a tool finds its own files.
const KNOWN_SCRIPTS: [&str; 34] = [
    "_go_select",
    "binutils_linux-64",
    "binutils_linux-aarch64",
    "dbus",
    "gcc_linux-64",
    "gcc_linux-aarch64",
    "gdal",
    "gdk-pixbuf",
    "gfortran_linux-64",
    "gfortran_linux-aarch64",
    "glib",
    "go",
    "go-cgo",
    "go-nocgo",
    "graphviz",
    "gtk2",
    "gtk3",
    "gtk4",
    "gxx_linux-64",
    "gxx_linux-aarch64",
    "libgdal",
    "libgdal-core",
    "libglib",
    "librsvg",
    "libxml2",
    "libxml2-16",
    "maven",
    "openjdk",
    "proj",
    "r-base",
    "ruby",
    "rust",
    "tesseract",
    "texlive-core",
];

pub(super) struct Micromamba;

impl FetchedInstaller for Micromamba {
    fn prefix(&self) -> Vec<String> {
        vec![PACKAGE.into(), "install".into()]
    }

    fn package(&self) -> &'static str {
        PACKAGE
    }

    fn cost(&self) -> u64 {
        repodata::ZSTD_COST + archive::MAX_UNPACKED_BYTES
    }

    fn extract(
        &self,
        filename: &str,
        content: &mut dyn Content,
        program: &mut dyn Write,
    ) -> io::Result<()> {
        archive::extract(filename, content, "bin/micromamba", program)
    }
}

impl Tooling for Micromamba {
    fn fetched_installer(&self) -> Option<&'static dyn FetchedInstaller> {
        Some(&Self)
    }

    fn known_scripts(&self) -> &'static [&'static str] {
        &KNOWN_SCRIPTS
    }

    /// Its prefix is never the operator's.
    fn bypass<'a>(&self, _: &'a [String]) -> Option<&'a str> {
        None
    }

    fn survey_program(&self) -> GuestProgram {
        GuestProgram("conda_survey")
    }

    fn adapt(&self, argv: &mut Vec<String>, survey: &SandboxInventory) {
        let python = survey.platform.get("python").cloned().unwrap_or_default();
        let source = GuestProgram("conda_install").source();
        argv.splice(..argv.len().min(1), [python, "-I".into(), "-S".into(), "-c".into(), source]);
    }

    fn exclusion(&self, name: &str, version: &str) -> Option<String> {
        // The version is the sandbox's word.
        Some(format!("{name}!={version}")).filter(|spec| spec::parse(spec).is_ok())
    }

    fn without_dependencies(&self) -> Option<&'static str> {
        Some("--no-deps")
    }

    fn script_commands(&self, _: &[String], records: &[String]) -> Option<Vec<Vec<String>>> {
        Some(vec![[&[PACKAGE.into(), "run-scripts".into()], records].concat()])
    }

    fn environment(
        &self,
        address: &Url,
        permits_scripts: bool,
        survey: &SandboxInventory,
    ) -> Vec<(String, String)> {
        let request = json!({
            "channel": address.as_str().trim_end_matches('/'),
            "installer": format!("{address}{INSTALLER_PATH}"),
            "certificate": survey.temporary(CERTIFICATE),
            "prefix": survey.platform.get("prefix"),
            "permits_scripts": permits_scripts,
        });
        vec![("AK_CONDA_REQUEST".into(), request.to_string())]
    }

    fn hint(&self, name: &str, _: &SandboxInventory) -> Option<String> {
        let known = common_names::package_for(name).filter(|known| *known != name)?;
        Some(format!("conda-forge has it as {}", crate::text::list(known.split(' '))))
    }

    fn without_retries(&self) -> &'static [(&'static str, &'static str)] {
        &[]
    }

    fn sample(&self, _: &str) -> io::Result<Sample> {
        let name = "ak-sandbox-check";
        let filename = format!("{name}-1.0.0-0.tar.bz2");
        let path = format!("share/{name}");
        let mut record = json!({
            "name": name, "version": "1.0.0", "build": "0", "build_number": 0, "noarch": "generic",
        });
        let paths = json!({"paths_version": 1, "paths": [{"_path": path, "path_type": "hardlink", "size_in_bytes": 0}]});
        let package = archive::pack(&[
            ("info/index.json", record.to_string()),
            ("info/paths.json", paths.to_string()),
            (&path, String::new()),
        ])?;
        let facts = [
            ("sha256".into(), json!(Digest::sha256_of(package.as_slice())?.hex())),
            ("size".into(), json!(package.len())),
        ];
        record.as_object_mut().into_iter().for_each(|fields| fields.extend(facts.clone()));
        let list = json!({"packages": {&filename: record}}).to_string().into_bytes();
        let files =
            [("/noarch/repodata.json".into(), list), (format!("/noarch/{filename}"), package)];
        Ok(Sample { name, code: "", files: files.into() })
    }
}
