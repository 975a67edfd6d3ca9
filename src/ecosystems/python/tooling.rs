//! pip and uv, as the gateway runs them.

use std::io;

use url::Url;

use crate::ecosystems::Digest;
use crate::ecosystems::system::RUNTIME;
use crate::ecosystems::tooling::{
    CONCURRENT_REQUESTS, CommandSetup, Sample, SandboxInventory, Tooling,
};
use crate::ecosystems::unpacking::Unpacking;
use crate::guest::GuestProgram;
use crate::text::pattern;

/// Modules that models ask for by the name that they import, and the distributions that have them.
const DISTRIBUTIONS: [(&str, &str); 24] = [
    ("attr", "attrs"),
    ("bs4", "beautifulsoup4"),
    ("cairo", "pycairo"),
    ("crypto", "pycryptodome"),
    ("cv2", "opencv-python-headless"),
    ("dateutil", "python-dateutil"),
    ("docx", "python-docx"),
    ("dotenv", "python-dotenv"),
    ("fitz", "pymupdf"),
    ("git", "gitpython"),
    ("jwt", "pyjwt"),
    ("magic", "python-magic"),
    ("mpl-toolkits", "matplotlib"),
    ("mysqldb", "mysqlclient"),
    ("odf", "odfpy"),
    ("openssl", "pyopenssl"),
    ("pil", "pillow"),
    ("pkg-resources", "setuptools"),
    ("pptx", "python-pptx"),
    ("psycopg2", "psycopg2-binary"),
    ("serial", "pyserial"),
    ("skimage", "scikit-image"),
    ("sklearn", "scikit-learn"),
    ("yaml", "pyyaml"),
];

/// A file is verified whole before its first byte is sent, so installers must wait for it.
pub(super) const ONE_DAY: &str = "86400";

pub(super) struct PipAndUv;

impl Tooling for PipAndUv {
    fn bypass<'a>(&self, prefix: &'a [String]) -> Option<&'a str> {
        // pip takes any prefix of a long option that no other has.
        let names_an_index = pattern!(
            r"(?x)^( -[UIqv]*[if]
            | --(ind(ex?)? | index-(ur?l?)? | extra-[a-z-]* | fi[a-z-]* | no-ind[a-z]* | default-index | pypi-url | offline)(=|$)
            | (PIP|UV)_(\w*INDEX\w*|FIND_LINKS)= )"
        );
        // To uv, `--isolated` only skips config files. To pip, it also skips our variables.
        let is_uv = prefix.iter().any(|token| token.rsplit('/').next() == Some("uv"));
        let is_bypass = |token: &&String| {
            names_an_index.is_match(token) || (!is_uv && token.starts_with("--is"))
        };
        prefix.iter().find(is_bypass).map(String::as_str)
    }

    fn survey_program(&self) -> GuestProgram {
        GuestProgram("python_survey")
    }

    fn unpacking(&self) -> Option<&'static dyn Unpacking> {
        Some(&super::unpacking::Wheels)
    }

    fn without_dependencies(&self) -> Option<&'static str> {
        Some("--no-deps")
    }

    fn exclusion(&self, name: &str, version: &str) -> Option<String> {
        // The version is the sandbox's word.
        version.parse::<pep440_rs::Version>().ok().map(|version| format!("{name}!={version}"))
    }

    fn adapt(&self, argv: &mut Vec<String>, survey: &SandboxInventory) {
        if survey.environment().is_some() {
            without_destination(argv);
        }
        // With another runtime, that version may not be the installer's own.
        if survey
            .platform
            .get("python_version")
            .filter(|_| !survey.platform.contains_key(RUNTIME))
            .is_some_and(|python| super::versions::satisfies(">=3.11", python))
        {
            without_working_directory(argv);
        }
    }

    fn environment(
        &self,
        address: &Url,
        permits_scripts: bool,
        survey: &SandboxInventory,
    ) -> Vec<(String, String)> {
        // uv compares it, as text, with the one in a lock file.
        let index = address.as_str().trim_end_matches('/').to_owned();
        let fixed = [
            ("PIP_INDEX_URL", index.as_str()),
            ("PIP_TRUSTED_HOST", trusted_host(address)),
            ("PIP_CONFIG_FILE", "/dev/null"),
            ("PIP_NO_CACHE_DIR", "1"),
            ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
            ("PIP_PROGRESS_BAR", "off"),
            // The folder is on `PATH` from the next call on. pip takes this value for whether to warn.
            ("PIP_NO_WARN_SCRIPT_LOCATION", "0"),
            ("PIP_RETRIES", "0"),
            ("PIP_TIMEOUT", ONE_DAY),
            ("PIP_DEFAULT_TIMEOUT", ONE_DAY),
            // A sandbox is thrown away, so there is no system to protect (PEP 668).
            ("PIP_BREAK_SYSTEM_PACKAGES", "1"),
            ("PIP_ROOT_USER_ACTION", "ignore"),
            ("UV_BREAK_SYSTEM_PACKAGES", "1"),
            ("UV_DEFAULT_INDEX", &index),
            ("UV_INDEX_URL", &index),
            ("UV_NO_CONFIG", "1"),
            ("UV_NO_CACHE", "1"),
            ("UV_NO_PROGRESS", "1"),
            ("UV_PYTHON_DOWNLOADS", "never"),
            // Its cache is gone afterwards, and may be on another file system.
            ("UV_LINK_MODE", "copy"),
            ("UV_CONCURRENT_DOWNLOADS", CONCURRENT_REQUESTS),
            ("UV_HTTP_RETRIES", "0"),
            ("UV_HTTP_TIMEOUT", ONE_DAY),
            // It keeps a planted `pip.py` out, but would also reach a build and break its imports.
            ("PYTHONSAFEPATH", if permits_scripts { "" } else { "1" }),
        ];
        let unset = [
            "PIP_EXTRA_INDEX_URL",
            "PIP_FIND_LINKS",
            "PIP_NO_INDEX",
            "PIP_PYPI_URL",
            "PIP_PROXY",
            "PIP_ISOLATED",
            "PIP_REQUIRE_VIRTUALENV",
            "PIP_REQUIRE_VENV",
            "UV_INDEX",
            "UV_EXTRA_INDEX_URL",
            "UV_FIND_LINKS",
            "UV_NO_INDEX",
            "UV_OFFLINE",
            "UV_CONFIG_FILE",
        ];
        let ours = fixed.into_iter().chain(unset.map(|name| (name, "")));
        survey
            .variables
            .clone()
            .into_iter()
            .chain(ours.map(|(name, value)| (name.into(), value.into())))
            .collect()
    }

    fn command_setup(&self, address: &Url, _: bool, folder: &str) -> CommandSetup {
        // uv compares it, as text, with the one in a lock file.
        let index = address.as_str().trim_end_matches('/');
        let variables = [
            ("PIP_INDEX_URL", index),
            ("PIP_EXTRA_INDEX_URL", ""),
            ("PIP_TRUSTED_HOST", trusted_host(address)),
            ("PIP_NO_CACHE_DIR", "1"),
            ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
            ("PIP_BREAK_SYSTEM_PACKAGES", "1"),
            ("PIP_ROOT_USER_ACTION", "ignore"),
            ("PIP_DEFAULT_TIMEOUT", ONE_DAY),
            ("UV_HTTP_TIMEOUT", ONE_DAY),
            // A variable would outrank a project's own index, and so put a namesake in place of its package.
            ("XDG_CONFIG_DIRS", &format!("{folder}:/etc/xdg")),
        ];
        let for_uv = format!("[[index]]\nurl = {}\ndefault = true\n", serde_json::json!(index));
        CommandSetup {
            variables: variables.map(|(name, value)| (name.into(), value.into())).into(),
            files: vec![("uv/uv.toml".into(), for_uv)],
        }
    }

    fn hint(&self, name: &str, survey: &SandboxInventory) -> Option<String> {
        if survey.built_in.iter().any(|module| module == name) {
            return Some(
                "it is in Python's standard library, so import it without installing".into(),
            );
        }
        let (_, distribution) = DISTRIBUTIONS.iter().find(|(module, _)| *module == name)?;
        Some(format!("to import that module, install {distribution}"))
    }

    fn without_retries(&self) -> &'static [(&'static str, &'static str)] {
        // pip says why it could not connect only as it tries again, which the first time is at once.
        &[("PIP_RETRIES", "1"), ("UV_HTTP_RETRIES", "0")]
    }

    fn sample(&self, _: &str) -> io::Result<Sample> {
        let (filename, wheel) = super::wheel::with_empty_module("ak_sandbox_check")?;
        let hash = Digest::sha256_of(wheel.as_slice())?.joined_by('=');
        let page = format!("<a href=\"/{filename}#{hash}\">{filename}</a>");
        Ok(Sample {
            name: "ak-sandbox-check",
            code: "import ak_sandbox_check",
            files: [
                ("/ak-sandbox-check/".into(), page.into_bytes()),
                (format!("/{filename}"), wheel),
            ]
            .into(),
        })
    }
}

/// pip passes over a plain HTTP index that it has not been told to trust.
fn trusted_host(address: &Url) -> &str {
    if address.scheme() == "http" { address.authority() } else { "" }
}

/// Takes out the operator's options that say where packages go, which would contradict an environment.
fn without_destination(argv: &mut Vec<String>) {
    let mut is_value = false;
    argv.retain(|token| {
        let takes_value = pattern!(r"^(-t|-p|--target|--prefix|--root|--python)$").is_match(token);
        let is_whole = pattern!(r"^--(user$|system$|(target|prefix|root|python)=)").is_match(token);
        !(std::mem::replace(&mut is_value, takes_value) || takes_value || is_whole)
    });
}

/// Keeps `python -m pip` from running a `pip.py` in the working directory. It needs Python 3.11.
pub fn without_working_directory(argv: &mut Vec<String>) {
    if let [program, option, ..] = argv.as_slice()
        && option == "-m"
        && pattern!(r"(^|/)python3?(\.\d\d)?$").is_match(program)
        && !program.ends_with(".10")
    {
        argv.insert(1, "-P".into());
    }
}
