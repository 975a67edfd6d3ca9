//! npm, as the gateway runs it. pnpm, Yarn and Bun are pointed at the gateway too.

use std::io;

use indexmap::IndexMap;
use serde_json::json;
use url::Url;

use crate::ecosystems::Digest;
use crate::ecosystems::tooling::{
    CERTIFICATE, CONCURRENT_REQUESTS, CommandSetup, Sample, SandboxInventory, Tooling,
};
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

    fn keeps_whole_tree(&self) -> bool {
        true
    }

    fn upgrades_requested(&self) -> bool {
        true
    }

    fn script_commands(&self, prefix: &[String], folders: &[String]) -> Option<Vec<Vec<String>>> {
        // Only a project has the record that says which release is in a folder.
        let is_elsewhere = |token: &String| {
            pattern!(r"^(-g|-C|--(global|prefix|location)(=.*)?)$").is_match(token)
        };
        let npm =
            prefix.iter().position(|token| pattern!(r"(^|/)npm([.-][^/]*)?$").is_match(token));
        let launcher = prefix.get(..=npm.filter(|_| !prefix.iter().any(is_elsewhere))?)?;
        // pnpm keeps each package in a tree of its own.
        let tree_of = pattern!(r"^(.*/\.pnpm/[^/]+|.*?)/node_modules/");
        let mut by_tree = IndexMap::<_, Vec<String>>::new();
        for folder in folders {
            let (_, [tree]) = tree_of.captures(folder)?.extract();
            by_tree.entry(tree).or_default().push(folder.clone());
        }
        let command = |(tree, folders): (&str, Vec<String>)| {
            [launcher, &["rebuild".into(), format!("--prefix={tree}")], &folders].concat()
        };
        Some(by_tree.into_iter().map(command).collect())
    }

    /// A shell drops a variable with a scope in its name, and npm reads `_` there as `-`.
    fn add_arguments(&self, argv: &mut Vec<String>, address: &Url, survey: &SandboxInventory) {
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
            scopes.take(MAX_SCOPES).map(|scope| format!("{option}{scope}:registry={address}")),
        );
    }

    fn environment(
        &self,
        address: &Url,
        permits_scripts: bool,
        survey: &SandboxInventory,
    ) -> Vec<(String, String)> {
        let fact = |key| survey.platform.get(key).map_or("", String::as_str);
        // A project's own registry is refused by the proxy unless it is the operator's, so that no namesake is installed.
        let registry =
            Some(fact("own_registry")).filter(|own| !own.is_empty()).unwrap_or(address.as_str());
        let ignores_scripts = (!permits_scripts).to_string();
        let if_permitted = if permits_scripts { "true" } else { "" };
        // Each takes a file from its own cache without asking, which would pass by the rules.
        let cache = survey.temporary("cache");
        let certificate = survey.temporary(CERTIFICATE);
        let shared = [
            // An image's own would be trusted in place of the usual variable's.
            ("cafile", certificate.as_str()),
            ("registry", registry),
            ("ignore_scripts", &ignores_scripts),
            ("offline", "false"),
            ("update_notifier", "false"),
            ("fetch_retries", "0"),
            ("fetch_timeout", "86400000"),
        ];
        let of_npm = [
            // npm 10 runs a linked folder's `prepare` in spite of `ignore_scripts`.
            ("script_shell", "true"),
            // npm 12 runs no script that is not approved, unless this is set.
            ("dangerously_allow_all_scripts", if_permitted),
            ("cache", &cache),
            // The cache is gone by the time that anyone reads the log that an error names.
            ("logs_dir", fact("logs")),
            // A lock file may have any registry's addresses, at which only the gateway answers.
            ("allow_remote", "all"),
            ("prefer_online", "true"),
            ("audit", "false"),
            ("fund", "false"),
            ("progress", "false"),
            // Without it node-gyp downloads the headers.
            ("nodedir", fact("node_headers")),
        ];
        let of_npm = of_npm.into_iter().filter(|(key, _)| match *key {
            "script_shell" => !permits_scripts,
            "nodedir" => permits_scripts,
            _ => true,
        });
        let of_pnpm = [
            ("dangerously_allow_all_builds", if_permitted),
            ("cache_dir", &cache),
            ("store_dir", fact("store")),
            ("network_concurrency", CONCURRENT_REQUESTS),
        ];
        // Before version 11, pnpm reads npm's variables, of which npm warns if it does not know them.
        let of_old_pnpm = of_pnpm.into_iter().filter(|_| fact("tool") == "pnpm");
        let npm =
            shared.into_iter().chain(of_npm).chain(of_old_pnpm).map(|setting| ("npm", setting));
        let pnpm = shared.into_iter().chain(of_pnpm).map(|setting| ("pnpm", setting));
        // Each reads both spellings, and an image may have set either.
        let both = npm.chain(pnpm).flat_map(|(tool, (key, value))| {
            let name = format!("{tool}_config_{key}");
            [(name.to_uppercase(), value), (name, value)]
        });
        let of_yarn = match fact("tool") {
            // It stops at a variable that it does not know.
            "later yarn" => vec![
                ("YARN_NPM_REGISTRY_SERVER", registry),
                ("YARN_GLOBAL_FOLDER", fact("yarn_folder")),
                ("YARN_UNSAFE_HTTP_WHITELIST", "*"),
                ("YARN_ENABLE_TELEMETRY", "0"),
                ("YARN_HTTP_RETRY", "0"),
                ("YARN_HTTP_TIMEOUT", "86400000"),
                ("YARN_NETWORK_CONCURRENCY", CONCURRENT_REQUESTS),
            ],
            _ => vec![
                ("YARN_REGISTRY", registry),
                ("YARN_CACHE_FOLDER", &cache),
                ("YARN_NETWORK_TIMEOUT", "86400000"),
                ("YARN_DISABLE_SELF_UPDATE_CHECK", "true"),
            ],
        };
        let others = of_yarn.into_iter().chain([("BUN_CONFIG_REGISTRY", registry)]);
        let scopes = survey.registry_variables.iter().map(|name| (name.as_str(), address.as_str()));
        let rest = others.chain(scopes).map(|(name, value)| (name.to_owned(), value));
        let ours = both.chain(rest).map(|(name, value)| (name, value.to_owned()));
        survey.variables.clone().into_iter().chain(ours).collect()
    }

    fn command_setup(&self, address: &Url, permits_scripts: bool, folder: &str) -> CommandSetup {
        // As a variable it would outrank a project's own registry, and so put a namesake in place of its package.
        let config = format!(
            "registry={address}\naudit=false\nfund=false\nupdate-notifier=false\nfetch-timeout=86400000\n"
        );
        let (quoted, ignores) = (json!(address.as_str()), !permits_scripts);
        let mut setup = CommandSetup {
            variables: vec![("npm_config_globalconfig".into(), format!("{folder}/npmrc"))],
            files: vec![
                // From version 11, pnpm reads none of npm's global settings.
                ("~/.config/pnpm/auth.ini".into(), format!("registry={address}\n")),
                ("npmrc".into(), config),
                (
                    "~/.yarnrc".into(),
                    format!(
                        "registry {quoted}\ndisable-self-update-check true\nnetwork-timeout 86400000\n--install.ignore-scripts {ignores}\n--add.ignore-scripts {ignores}\n--upgrade.ignore-scripts {ignores}\n"
                    ),
                ),
                (
                    "~/.yarnrc.yml".into(),
                    format!(
                        "npmRegistryServer: {quoted}\nunsafeHttpWhitelist: ['*']\nenableTelemetry: false\nenableScripts: {permits_scripts}\n"
                    ),
                ),
            ],
        };
        if !permits_scripts {
            // `ignore-scripts` would skip the project's own too, such as the `prepack` that builds it.
            for name in ["npm_config_script_shell", "pnpm_config_script_shell"] {
                setup.variables.push((name.into(), format!("{folder}/script-shell")));
            }
            for name in ["script-shell", "bin/sh"] {
                setup.files.push((name.into(), include_str!("script_shell.sh").into()));
            }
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

    fn command_hint(&self, output: &str) -> Option<&'static str> {
        pattern!(r"npm (error|ERR!) .*(ENOENT|EROFS|EACCES).* '/[^']*/lib/node_modules[/']").is_match(output).then_some(
            "npm's global folder cannot be written here; use npx, or npm install -g --prefix ~/.local, whose programs are on PATH",
        )
    }

    fn without_retries(&self) -> &'static [(&'static str, &'static str)] {
        &[("npm_config_fetch_retries", "0"), ("pnpm_config_fetch_retries", "0")]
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
