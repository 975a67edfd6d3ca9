//! The gateway's parsers, whose input is a registry's to choose, and the denylist.
#![cfg(test)]

mod common;

use std::collections::{BTreeMap, BTreeSet};

use ak_sandbox::config::{Age, PackageList};
use ak_sandbox::ecosystems::registry::{
    Denial, Dependency, Filter, Hide, Page, Platform, Protocol, RawPage, RegistryFile,
};
use ak_sandbox::ecosystems::{self, Digest, node, python};
use proptest::prelude::*;
use serde_json::{Value, json};
use sha2::Digest as _;

fn protocol(ecosystem: &str) -> &'static dyn Protocol {
    ecosystems::named(ecosystem).unwrap().protocol()
}

fn platform() -> Platform {
    let facts = [
        ("python_version", "3.11"),
        ("python_full_version", "3.11.2"),
        ("implementation_name", "cpython"),
        ("platform_machine", "x86_64"),
        ("interpreter_tag", "cp311"),
        ("abi_tag", "cp311"),
        ("glibc", "2.36"),
        // Not believed.
        ("sys_platform", "win32"),
    ];
    facts.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

/// Denies the package `bad`, and any version that starts with 9.
struct Lab(Platform);

impl Filter for Lab {
    fn keeps_addresses(&self) -> bool {
        false
    }

    fn platform(&self) -> &Platform {
        &self.0
    }

    fn address_of(&self, path: &str) -> String {
        format!("{}{path}", "http://gateway")
    }

    fn source_archive(&self, _: &str) -> ak_sandbox::ecosystems::registry::SourceArchive {
        ak_sandbox::ecosystems::registry::SourceArchive::Served
    }

    fn denial(&self, name: &str, _: Option<&str>) -> Option<Denial> {
        (name == "bad").then(|| Denial::Deny(name.into()))
    }

    fn apply(&self, file: &mut RegistryFile, own: Option<Hide>) {
        file.hidden =
            file.version.starts_with('9').then(|| Hide::Denied(Denial::Deny("9".into()))).or(own);
    }
}

fn page(ecosystem: &str, name: &str, body: impl Into<Vec<u8>>, is_json: bool) -> Option<Page> {
    let raw = RawPage {
        url: "https://mirror.example.com/simple/lab-app/".parse().unwrap(),
        is_json,
        body: body.into(),
    };
    protocol(ecosystem).read_page(name, raw, &Lab(platform()))
}

fn requirement(line: &str) -> Option<Dependency> {
    protocol("python").dependency(line, &platform())
}

fn list(ecosystem: &str, entry: &str) -> Option<PackageList> {
    BTreeMap::from([(ecosystem.to_owned(), vec![entry.to_owned()])]).try_into().ok()
}

/// `valid` with some bytes replaced.
fn damaged(valid: String) -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec((0..valid.len(), any::<u8>()), 0..4).prop_map(move |changes| {
        let mut bytes = valid.clone().into_bytes();
        changes.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        bytes
    })
}

fn filename() -> impl Strategy<Value = String> {
    "(lab_app|Lab\\.App|lab-app|other|\\.\\./x)-(1\\.0|2!1rc1|x|1\\+a|1\"<)(-py3-none-any\\.whl|\\.tar\\.gz|\\.exe)"
}

#[test]
fn a_denied_range_covers_its_pre_releases_and_what_cannot_be_read() {
    for (ecosystem, entry, version, is_denied) in [
        ("python", "a<2", "2.0rc1", true),
        ("python", "a<2", "2.0", false),
        ("python", "a==1.2.3", "1.2.3+local", true),
        ("python", "a >= 1, < 2", "1.5", true),
        ("python", "a==1", "not a version", true),
        ("node", "a@>=1 <2", "1.5.0-beta.1", true),
        ("node", "a@1.2.3 || 1.2.5", "1.2.4", false),
    ] {
        let denial = list(ecosystem, entry).unwrap();
        let found = denial.denies(ecosystems::named(ecosystem).unwrap(), "A", Some(version));
        assert_eq!(found.is_some(), is_denied, "{entry} {version}");
    }
}

#[test]
fn a_requirement_gives_its_name_its_range_and_its_extras() {
    let found = requirement(
        "Lab_Words [A_b, c] (>=1, <2) ; os_name == 'posix' and extra == \"More_Words\"",
    )
    .unwrap();
    assert_eq!(
        (found.name.as_str(), found.range.as_str(), found.direct),
        ("lab-words", ">=1,<2", None)
    );
    assert_eq!(
        (found.extras, found.only_with),
        (vec!["a-b".into(), "c".into()], vec!["more-words".into()])
    );
}

#[test]
fn a_marker_is_false_only_where_that_is_certain() {
    for (line, only_with) in [
        ("a; python_version >= '3' or extra == 'x'", Some("")),
        ("a; python_version < '3.8' or extra == 'x'", Some("x")),
        ("a; (extra == 'x' or 'y' == extra) and python_version > '3.9'", Some("x y")),
        ("a; python_version < '3.8' and extra == 'x'", None),
        ("a; '3.12' <= python_version", None),
        ("a; sys_platform == 'win32'", None),
        ("a; 'linux' not in sys.platform", None),
        ("a; platform_release >= '99'", Some("")),
        ("a; sys_platform == 'win32' and", Some("")),
        ("a; sys_platform == 'linu\\x78'", Some("")),
        ("a @ https://mirror.example.com/a; sys_platform == 'win32'", None),
        // Without a space, the marker is part of the URL.
        ("a @ file:///a;sys_platform=='win32'", Some("")),
    ] {
        assert_eq!(
            requirement(line).map(|found| found.only_with.join(" ")).as_deref(),
            only_with,
            "{line}"
        );
    }
}

#[test]
fn a_url_is_found_wherever_python_would_find_its_header() {
    let padding = format!("License: x\n{}", " y\n".repeat(1_000_000));
    for headers in [
        format!("{padding}Requires-Dist: z @ file:///z\n"),
        "Name: a\rrequires-dist: z @ file:///z".into(),
        "Name: a\r\nRequires-Dist: z\r\n @ file:///z\r\n\r\nText".into(),
    ] {
        let contents =
            protocol("python").read_metadata(&mut headers.as_bytes(), &platform()).unwrap();
        assert_eq!(contents.dependencies[0].direct, Some("a URL"));
    }
    assert!(
        protocol("python").read_metadata(&mut padding.repeat(3).as_bytes(), &platform()).is_err()
    );
}

#[test]
fn a_wheel_is_usable_only_with_the_sandboxs_tags() {
    for (tags, is_usable) in [
        ("py2.py3-none-any", true),
        ("cp38-abi3-manylinux_2_17_x86_64.manylinux2014_x86_64", true),
        ("cp311-cp311-manylinux_2_28_x86_64", true),
        ("cp311-cp311-manylinux_2_39_x86_64", false),
        ("cp311-cp311-musllinux_1_2_x86_64", false),
        ("cp311-cp311-manylinux2014_aarch64", false),
        ("cp312-abi3-linux_x86_64", false),
        ("cp39-cp39-linux_x86_64", false),
        ("py3-none-win_amd64", false),
    ] {
        let listed = page("python", "a", format!("<a href='a-1-{tags}.whl'>"), false).unwrap();
        assert_eq!(listed.files[0].is_usable, is_usable, "{tags}");
    }
}

#[test]
fn a_tag_moves_off_a_hidden_release_and_past_a_deprecated_one() {
    let dist = json!({"tarball": "/a.tgz"});
    let document = json!({
        "dist-tags": {"latest": "9.0.0"},
        "time": {"1.0.0": "2020-01-01T00:00:00Z", "9.0.0": "2021-01-01T00:00:00Z"},
        "versions": {
            "1.0.0": {"dist": dist},
            "2.0.0": {"dist": dist, "deprecated": "old"},
            "3.0.0": {"dist": dist, "bundleDependencies": {"bad": "1"}},
            "4.0.0": {"dist": dist, "bundledDependencies": ["nick"], "dependencies": {"nick": "npm:bad@1"}},
            "5.0.0": {"dist": dist, "bundleDependencies": "bad"},
            "6.0.0-rc.1": {"dist": dist},
            "9.0.0": {"dist": dist},
        },
    });

    let served: Value =
        serde_json::from_slice(&page("node", "a", document.to_string(), true).unwrap().bodies[0].1)
            .unwrap();

    assert_eq!(served["dist-tags"], json!({"latest": "1.0.0"}));
    assert_eq!(
        Vec::from_iter(served["versions"].as_object().unwrap().keys()),
        ["1.0.0", "2.0.0", "6.0.0-rc.1"]
    );
    assert_eq!(
        served["time"],
        json!({"1.0.0": "2020-01-01T00:00:00Z", "modified": "2020-01-01T00:00:00Z"})
    );
}

#[test]
fn a_page_with_too_many_entries_is_refused() {
    assert!(
        page("python", "a", format!("{{\"files\": [{}0]}}", "0,".repeat(100_000)), true).is_none()
    );
    assert!(page("python", "a", "<a>".repeat(100_002), false).is_none());
}

#[test]
fn a_python_page_with_too_much_text_to_keep_or_serve_is_refused() {
    let is_read = |count: usize, query: usize, reason: usize| {
        let query = "x".repeat(query);
        let reason = "x".repeat(reason);
        let file = |number| {
            format!(
                r#"{{"filename": "a-1.{number}-py3-none-any.whl", "url": "a?{query}", "core-metadata": true,
                    "yanked": "{reason}", "requires-python": "{reason}"}}"#
            )
        };
        let files: Vec<_> = (0..count).map(file).collect();
        page("python", "a", format!(r#"{{"files": [{}]}}"#, files.join(",")), true).is_some()
    };

    // A file's address is kept twice, once for its metadata.
    assert!(is_read(8_000, 4_000, 0) && !is_read(8_500, 4_000, 0));
    assert!(is_read(22_000, 0, 200) && !is_read(23_000, 0, 200));
}

proptest! {
    #![proptest_config(common::seeded(2048))]

    #[test]
    fn html_and_json_list_the_same_plain_files_of_the_project(names in prop::collection::vec(filename(), 0..6)) {
        let hash = "ab".repeat(32);
        let url = |name: &String| format!("../../files/{}", name.replace('/', "%2F").replace('"', "%22"));
        let html: String = names.iter().map(|name| format!("<a href=\"{}#sha256={hash}\">x</a>", url(name))).collect();
        let files: Vec<_> = names.iter().map(|name| json!({"filename": name, "url": url(name), "hashes": {"sha256": hash}})).collect();

        let links = page("python", "lab-app", html, false).unwrap().files;

        prop_assert_eq!(&links, &page("python", "lab-app", json!({"files": files}).to_string(), true).unwrap().files);
        let is_valid = |name: &&String| name.to_lowercase().starts_with("lab") && !["-x", "\"", ".exe"].iter().any(|bad| name.contains(bad))
            && !(name.starts_with("lab-app") && name.ends_with(".whl"));
        prop_assert_eq!(links.iter().map(|file| &file.filename).collect::<BTreeSet<_>>(), names.iter().filter(is_valid).collect::<BTreeSet<_>>());
    }

    #[test]
    fn a_damaged_python_page_lists_only_plain_names(
        html in damaged("<base href=/x/><a href='lab_app-1.0.tar.gz#sha256=00' data-yanked data-core-metadata=sha256=1>".into()),
        json in damaged(json!({"files": [{"filename": "lab_app-1.0.zip", "url": "a", "hashes": {}, "yanked": "x"}]}).to_string()),
    ) {
        for file in [page("python", "lab-app", json, true), page("python", "lab-app", html, false)].into_iter().flatten().flat_map(|page| page.files) {
            prop_assert!(file.filename.chars().all(|c| c.is_ascii_alphanumeric() || "._-+!".contains(c)));
        }
    }

    #[test]
    fn a_damaged_npm_document_lists_only_plain_names(document in damaged(json!({
        "versions": {"1.0.0-rc.1": {"dependencies": {"a": "npm:b@1"}, "dist": {"tarball": "/a", "integrity": "sha1-AA=="}}},
        "time": {"1.0.0-rc.1": "2020-01-01T00:00:00Z"},
    }).to_string())) {
        if let Some(page) = page("node", "@lab/app", document, true) {
            prop_assert!(page.files.iter().all(|file| file.filename.starts_with("app-") && !file.filename.contains('/')));
            prop_assert!(serde_json::from_slice::<Value>(&page.bodies[0].1).is_ok());
        }
    }

    #[test]
    fn a_dependency_is_a_registry_name_or_direct(name in ".{0,8}|[a@/.]{1,6}", wanted in ".{0,8}|(npm:)?[a@/.:^1]{0,8}") {
        if let Some(found) = protocol("node").dependency(&format!("{name}@{wanted}"), &platform()) {
            prop_assert!(node::spec::is_name(&found.name));
        }
        if let Some(found) = requirement(&format!("{name}{wanted}")) {
            prop_assert!(found.direct.is_some() || python::spec::is_name(&found.name));
        }
    }

    #[test]
    fn a_deny_entry_covers_its_own_name_and_no_longer_one(name in "[a-z][a-z0-9]{0,8}", junk in ".{0,12}") {
        for ecosystem in ecosystems::ALL {
            let denial = list(ecosystem.name(), &name).unwrap();
            let longer = format!("{name}x");
            prop_assert!(denial.denies(*ecosystem, &name.to_uppercase(), None).is_some());
            prop_assert!(denial.denies(*ecosystem, &longer, None).is_none());
            let with_a_space = format!("{name} x{junk}");
            prop_assert!(list(ecosystem.name(), &with_a_space).is_none());
        }
    }

    #[test]
    fn an_age_is_its_count_times_its_unit(count in 0u64..1000, (unit, seconds) in prop::sample::select(vec![("d", 86400), (" days", 86400), ("h", 3600), (" Weeks", 604_800)])) {
        let age = Age::try_from(format!("{count}{unit}")).unwrap();
        prop_assert_eq!(age.length.as_secs(), count * seconds);
        prop_assert!(Age::try_from(count.to_string()).is_err());
    }

    #[test]
    fn a_digest_matches_only_the_bytes_that_it_is_of(bytes in prop::collection::vec(any::<u8>(), 0..64)) {
        let digest = Digest::from_hex("sha512", &hex::encode(sha2::Sha512::digest(&bytes))).unwrap();
        let weaker = Digest::from_hex("sha1", &"00".repeat(20)).unwrap();
        let both = format!("{} {} md5-AAAA", weaker.integrity(), digest.integrity());
        prop_assert_eq!(Digest::from_integrity(&both), Some(digest.clone()));
        prop_assert!(digest.matches(bytes.as_slice()).unwrap());
        prop_assert!(!digest.matches([&bytes[..], b"x"].concat().as_slice()).unwrap());
    }
}

/// Pieces of conda's versions and ranges, whose parser is another project's.
const CONDA_RANGE: &str =
    r"(==?|!=|~=|[<>]=?|[,|.*_+! ()-]|[0-9]{1,2}|9{20}|a|dev|post|\.\*){0,10}";

proptest! {
    #![proptest_config(common::seeded(2048))]

    #[test]
    fn no_conda_spec_or_record_panics_or_spoils_the_list(range in CONDA_RANGE, version in CONDA_RANGE) {
        let conda = ecosystems::named("conda").unwrap();
        let spec = format!("a{range}");
        let pattern = conda.parse_pattern(&spec).and_then(|pattern| pattern.versions);
        let is_covered = pattern.is_none_or(|versions| versions.covers(&version));
        if conda.parse_spec(&spec).is_ok_and(|spec| spec.name == "a") {
            let wanted = conda.protocol().dependency(&spec, &platform()).unwrap();
            prop_assert_eq!(conda.protocol().satisfies(&wanted.range, &version), is_covered);
        }
        let record = json!({"name": "a", "version": version, "build": "0", "depends": [spec], "noarch": {"type": range}});
        let entry = json!(["noarch", format!("a-{version}-0.conda"), record]);
        let page = page("conda", "a", serde_json::to_string_pretty(&entry).unwrap(), false).unwrap();
        let (_, body) = page.bodies.first().unwrap();
        for line in str::from_utf8(body).unwrap().lines() {
            let list = format!("{{{}}}", line.strip_prefix("noarch ").unwrap());
            prop_assert!(serde_json::from_str::<Value>(&list).is_ok());
        }
    }
}
