//! The gateway's parsers, whose input is a registry's to choose, and the denylist.
#![cfg(test)]

mod common;

use std::collections::BTreeMap;

use ak_sandbox::config::{Age, PackageList};
use ak_sandbox::ecosystems::{self, Digest, node, python};
use proptest::prelude::*;
use serde_json::json;
use sha2::Digest as _;
use url::Url;

fn base() -> Url {
    "https://mirror.example.com/simple/lab-app/".parse().unwrap()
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
fn a_requirement_gives_its_name_its_extras_and_the_extras_that_need_it() {
    let found = python::requirement(
        "Lab_Words [A_b, c] (>=1) ; os_name == 'x' and extra == \"More_Words\"",
    )
    .unwrap();
    assert_eq!(found.name, "lab-words");
    assert_eq!(
        (found.extras, found.only_with),
        (vec!["a-b".into(), "c".into()], vec!["more-words".into()])
    );
    assert!(!found.is_direct && python::requirement("a[b] @ file:///x").unwrap().is_direct);
}

proptest! {
    #![proptest_config(common::seeded(2048))]

    #[test]
    fn html_and_json_list_the_same_plain_files_of_the_project(names in prop::collection::vec(filename(), 0..6)) {
        let hash = "ab".repeat(32);
        let url = |name: &String| format!("../../files/{}", name.replace('/', "%2F").replace('"', "%22"));
        let html: String = names.iter().map(|name| format!("<a href=\"{}#sha256={hash}\">x</a>", url(name))).collect();
        let files: Vec<_> = names.iter().map(|name| json!({"filename": name, "url": url(name), "hashes": {"sha256": hash}})).collect();

        let links = python::parse_html("lab-app", html.as_bytes(), &base());

        prop_assert_eq!(&links, &python::parse_json("lab-app", json!({"files": files}).to_string().as_bytes(), &base()).unwrap());
        let is_valid = |name: &&String| name.to_lowercase().starts_with("lab") && !["-x", "\"", ".exe"].iter().any(|bad| name.contains(bad))
            && !(name.starts_with("lab-app") && name.ends_with(".whl"));
        prop_assert_eq!(links.iter().map(|link| &link.file.filename).collect::<Vec<_>>(), names.iter().filter(is_valid).collect::<Vec<_>>());
    }

    #[test]
    fn a_damaged_python_page_lists_only_plain_names(
        html in damaged("<base href=/x/><a href='lab_app-1.0.tar.gz#sha256=00' data-yanked data-core-metadata=sha256=1>".into()),
        json in damaged(json!({"files": [{"filename": "lab_app-1.0.zip", "url": "a", "hashes": {}, "yanked": "x"}]}).to_string()),
    ) {
        let links = python::parse_json("lab-app", &json, &base()).into_iter().flatten();
        for link in links.chain(python::parse_html("lab-app", &html, &base())) {
            prop_assert!(link.file.filename.chars().all(|c| c.is_ascii_alphanumeric() || "._-+!".contains(c)));
        }
    }

    #[test]
    fn a_damaged_npm_document_lists_only_plain_names(page in damaged(json!({
        "versions": {"1.0.0-rc.1": {"dependencies": {"a": "npm:b@1"}, "dist": {"tarball": "/a", "integrity": "sha1-AA=="}}},
        "time": {"1.0.0-rc.1": "2020-01-01T00:00:00Z"},
    }).to_string())) {
        for release in node::parse("@lab/app", &page, &base()).iter().flat_map(|document| &document.releases) {
            prop_assert!(release.file.filename.starts_with("app-") && !release.file.filename.contains('/'));
        }
    }

    #[test]
    fn a_dependency_is_a_registry_name_or_direct(name in ".{0,8}|[a@/.]{1,6}", wanted in ".{0,8}|(npm:)?[a@/.:^1]{0,8}") {
        let found = node::dependency(&name, &wanted);
        prop_assert!(found.is_direct || node::spec::is_name(&found.name));
        if let Some(found) = python::requirement(&format!("{name}{wanted}")) {
            prop_assert!(python::spec::is_name(&found.name));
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
        for (extra, is_match) in [(&b""[..], true), (b"x", false)] {
            let mut verifier = digest.verifier();
            verifier.update(&bytes);
            verifier.update(extra);
            prop_assert_eq!(verifier.matches(), is_match);
        }
    }
}
