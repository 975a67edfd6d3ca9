//! npm, as the gateway runs it. pnpm, Yarn and Bun are pointed at the gateway too.

use std::io;

use serde_json::json;
use url::Url;

use crate::ecosystems::Digest;
use crate::ecosystems::tooling::{ByHand, CommandSetup, Sample, SandboxInventory, Tooling};
use crate::guest::GuestProgram;
use crate::text::pattern;

const MAX_SCOPES: usize = 100;

pub(super) struct Npm;

/// Whether `prefix` runs npm, as far as can be told. A script of the operator's is taken to.
pub(super) fn is_npm(prefix: &[String]) -> bool {
    !prefix
        .iter()
        .any(|token| pattern!(r"(^|/)(pnpm|yarn|yarnpkg|bun)([.-][^/]*)?$").is_match(token))
}

impl Tooling for Npm {
    fn bypass<'a>(&self, prefix: &'a [String]) -> Option<&'a str> {
        // npm takes any prefix of a long option that no other has.
        let names_a_registry = pattern!(
            r"(?i)^(--?(reg[a-z]*|offline|config\.registry|@[^:]+:registry)(=|$)|p?npm_config_\S*registry=)"
        );
        prefix.iter().map(String::as_str).find(|token| names_a_registry.is_match(token))
    }

    fn survey_program(&self) -> GuestProgram {
        GuestProgram("node_survey")
    }

    fn survey_edits_workspace(&self) -> bool {
        true
    }

    fn keeps_whole_tree(&self) -> bool {
        true
    }

    fn upgrades_requested(&self) -> bool {
        true
    }

    fn script_command(
        &self,
        prefix: &[String],
        folders: &[String],
        survey: &SandboxInventory,
    ) -> Option<Vec<String>> {
        // Only npm keeps the record that says which release is in a folder, and only in the project.
        let is_elsewhere = |token: &String| {
            pattern!(r"^(-g|-C|--(global|prefix|location)(=.*)?)$").is_match(token)
        };
        let npm =
            prefix.iter().position(|token| pattern!(r"(^|/)npm([.-][^/]*)?$").is_match(token));
        let launcher =
            prefix.iter().take(npm.filter(|_| !prefix.iter().any(is_elsewhere))? + 1).cloned();
        let project = survey.platform.get("project").map(|project| format!("--prefix={project}"));
        Some(
            launcher
                .chain(["rebuild".into()])
                .chain(project)
                .chain(folders.iter().cloned())
                .collect(),
        )
    }

    /// A shell drops a variable with a scope in its name, and npm reads `_` there as `-`.
    fn add_arguments(&self, argv: &mut Vec<String>, address: &str, survey: &SandboxInventory) {
        let Some(npm) =
            argv.iter().position(|token| pattern!(r"(^|/)p?npm([.-][^/]*)?$").is_match(token))
        else {
            return;
        };
        let is_pnpm = argv.get(npm).is_some_and(|token| pattern!(r"pnpm[^/]*$").is_match(token));
        let option = if is_pnpm { "--config." } else { "--" };
        let end = npm + argv.iter().skip(npm).take_while(|token| *token != "--").count();
        let scopes = survey
            .scopes
            .iter()
            .filter(|scope| pattern!(r"^@[A-Za-z0-9_.-]{1,214}$").is_match(scope));
        argv.splice(
            end..end,
            scopes.take(MAX_SCOPES).map(|scope| format!("{option}{scope}:registry={address}/")),
        );
    }

    fn environment(
        &self,
        address: &str,
        permits_scripts: bool,
        survey: &SandboxInventory,
    ) -> Vec<(String, String)> {
        let registry = format!("{address}/");
        let ignores_scripts = (!permits_scripts).to_string();
        // npm takes a file from its own cache without asking, which would pass by the rules.
        let cache = survey
            .platform
            .get("cache")
            .map(|folder| format!("{folder}/{}", address.rsplit(':').next().unwrap_or_default()));
        let shared = [
            ("registry", registry.as_str()),
            ("ignore_scripts", &ignores_scripts),
            // npm 10 runs a linked folder's `prepare` in spite of that.
            ("script_shell", "true"),
            // npm 12 runs no script that is not approved, unless this is set.
            ("dangerously_allow_all_scripts", if permits_scripts { "true" } else { "" }),
            ("cache", cache.as_deref().unwrap_or_default()),
            // The port differs each time, so no lock file may hold it or be followed to another host.
            ("omit_lockfile_registry_resolved", "true"),
            ("replace_registry_host", "always"),
            ("offline", "false"),
            ("prefer_online", "true"),
            ("noproxy", "127.0.0.1"),
            ("audit", "false"),
            ("fund", "false"),
            ("progress", "false"),
            ("update_notifier", "false"),
            ("fetch_retries", "0"),
            ("fetch_timeout", "86400000"),
        ];
        // Each reads both spellings, and an image may have set either.
        let spellings = |prefix: &str, key: &str| {
            [format!("{prefix}_{key}"), format!("{prefix}_{key}").to_uppercase()]
        };
        let npm = shared
            .iter()
            .filter(|(key, _)| *key != "script_shell" || !permits_scripts)
            .flat_map(|(key, value)| spellings("npm_config", key).map(|name| (name, *value)));
        let pnpm = [
            ("dangerously_allow_all_builds", if permits_scripts { "true" } else { "" }),
            ("cache_dir", cache.as_deref().unwrap_or_default()),
            ("registry", registry.as_str()),
            ("ignore_scripts", &ignores_scripts),
            ("fetch_retries", "0"),
            ("update_notifier", "false"),
        ];
        let pnpm = pnpm
            .into_iter()
            .chain(
                survey
                    .platform
                    .get("store")
                    .filter(|store| !store.is_empty())
                    .map(|store| ("store_dir", store.as_str())),
            )
            .flat_map(|(key, value)| spellings("pnpm_config", key).map(|name| (name, value)));
        let others = ["YARN_REGISTRY", "BUN_CONFIG_REGISTRY"].map(String::from).into_iter();
        let registries = others
            .chain(survey.registry_variables.iter().cloned())
            .map(|name| (name, registry.as_str()));
        npm.chain(pnpm).chain(registries).map(|(name, value)| (name, value.to_owned())).collect()
    }

    fn command_setup(&self, address: &Url, permits_scripts: bool, folder: &str) -> CommandSetup {
        // As a variable it would outrank a project's own registry, and so put a namesake in place of its package.
        let config = format!(
            "registry={address}\naudit=false\nfund=false\nupdate-notifier=false\nfetch-timeout=86400000\n"
        );
        let mut setup = CommandSetup {
            variables: vec![("npm_config_globalconfig".into(), format!("{folder}/npmrc"))],
            files: vec![("npmrc".into(), config)],
        };
        if !permits_scripts {
            setup.variables.push(("npm_config_ignore_scripts".into(), "true".into()));
            setup
                .variables
                .push(("npm_config_script_shell".into(), format!("{folder}/script-shell")));
            setup.files.push(("script-shell".into(), include_str!("script_shell.sh").into()));
        }
        setup
    }

    fn hint(&self, name: &str, _: &SandboxInventory) -> Option<String> {
        let is_built_in = pattern!(
            r"^(child_process|crypto|fs|https?|net|os|path|readline|stream|tls|worker_threads|zlib)$"
        );
        is_built_in
            .is_match(name)
            .then(|| "it is built into Node, so require it without installing".into())
    }

    fn by_hand(&self) -> ByHand {
        ByHand {
            command: pattern!(r"\b(npm|pnpm|yarn)\W+(install|i|ci|add)\b|\bnpx\b"),
            without_retries: &[
                ("npm_config_fetch_retries", "0"),
                ("npm_config_fetch_timeout", "5000"),
            ],
            failure: pattern!(r"\b(EAI_AGAIN|ENOTFOUND|ENETUNREACH|ETIMEDOUT|E403|FETCH_ERROR)\b"),
        }
    }

    fn sample(&self, url: &str) -> io::Result<Sample> {
        let name = "ak-sandbox-check";
        let manifest = json!({"name": name, "version": "1.0.0"}).to_string();
        let mut tarball = tar::Builder::new(flate2::write::GzEncoder::new(
            Vec::new(),
            flate2::Compression::fast(),
        ));
        for (path, content) in
            [("package/package.json", manifest.as_str()), ("package/index.js", "")]
        {
            let mut header = tar::Header::new_ustar();
            header.set_size(content.len() as u64);
            header.set_mode(0o644);
            tarball.append_data(&mut header, path, content.as_bytes())?;
        }
        let tarball = tarball.into_inner()?.finish()?;
        let dist = json!({"tarball": format!("{url}/sample.tgz"), "integrity": Digest::sha256_of(tarball.as_slice())?.integrity()});
        let page = json!({"dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {"dist": dist}}});
        Ok(Sample {
            name,
            code: "require('ak-sandbox-check')",
            files: [
                (format!("/{name}"), page.to_string().into_bytes()),
                ("/sample.tgz".into(), tarball),
            ]
            .into(),
        })
    }
}
