//! The spec rules against the labelled table, and properties that hold for any input.
#![cfg(test)]

mod common;

use ak_sandbox::ecosystems::{shell_command, validate};
use proptest::prelude::*;

fn rejection(spec: &str, ecosystem: &str) -> Option<String> {
    validate(&[spec], ecosystem).err().map(|error| error.to_string())
}

#[test]
fn every_labelled_spec_gets_its_verdict() {
    let rows: Vec<serde_json::Value> = include_str!("data/specs.jsonl")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert_eq!(rows.len(), 155);
    for row in rows {
        let verdict = rejection(row["spec"].as_str().unwrap(), row["ecosystem"].as_str().unwrap());
        assert_eq!(verdict.is_none(), row["expect"] == "accept", "{row}: {verdict:?}");
    }
}

#[test]
fn names_that_only_resemble_archives_are_registry_specs() {
    for (spec, ecosystem) in
        [("foo.zip==1.0", "python"), ("@s/foo.tgz@1.0.0", "node"), ("foo@~1", "node")]
    {
        assert_eq!(rejection(spec, ecosystem), None, "{spec}");
    }
}

#[test]
fn common_mistakes_get_a_hint() {
    for (spec, ecosystem, hint) in [
        ("requests@2.32.3", "python", "pin with =="),
        ("numpy==latest", "python", "the name alone for the newest"),
        ("requests >= 2.31", "python", "name>=1.2"),
        ("lodash==4.17.21", "node", "name@1.2.3"),
        ("react@>=17 <19", "node", "one version or range"),
    ] {
        assert!(rejection(spec, ecosystem).unwrap().contains(hint), "{spec}");
    }
}

#[test]
fn the_baseline_bounds_a_request_in_any_ecosystem() {
    let message = |specs: &[String]| validate(specs, "apt").unwrap_err().to_string();
    assert!(validate(&vec!["a".repeat(512); 256], "apt").is_ok());
    assert!(message(&vec!["a".into(); 257]).starts_with("package 256: "));
    assert!(message(&["a".into(), "a".repeat(513)]).starts_with("package 1: "));
    assert!(message(&[]).starts_with("package 0: "));
}

proptest! {
    #![proptest_config(common::seeded(4096))]

    #[test]
    fn no_input_panics_or_is_repeated(
        before in prop_oneof![".{0,8}", "[a@/\\[\\]=<>~^|.*+,0-9!-]{0,12}"],
        after in prop_oneof![".{0,8}", "[a@/\\[\\]=<>~^|.*+,0-9!-]{0,24}"],
    ) {
        for ecosystem in ["python", "node", "conda", "other"] {
            if let Some(message) = rejection(&format!("{before}zqx{after}"), ecosystem) {
                prop_assert!(message.starts_with("package 0: ") && !message.contains("zqx"));
            }
        }
    }

    #[test]
    fn a_command_splits_back_into_its_argv(argv in prop::collection::vec("[^\\x00]{0,12}", 1..6)) {
        prop_assert_eq!(shlex::split(&shell_command(&argv).unwrap()), Some(argv));
    }
}
