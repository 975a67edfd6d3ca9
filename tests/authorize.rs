//! Decisions at each checkpoint, time limits and workspace paths.
#![cfg(test)]

use ak_sandbox::config::{InstallPolicy, Policy, Settings, from_json};
use ak_sandbox::error::Error;
use ak_sandbox::policy::paths::WorkspacePath;
use ak_sandbox::policy::{
    Capabilities, Capability, Checkpoint, Decision, Operation, Reason, Target, authorize,
};

fn operation(name: &str, kind: Option<&str>, spec: &str) -> Operation {
    let kind = kind.map(String::from);
    Operation::new(name, kind.clone(), kind, || Ok(vec![spec.into()]))
}

fn permits(policy: &Policy, name: &str, kind: Option<&str>) -> bool {
    authorize(&operation(name, kind, "a"), policy, Checkpoint::Guard) == Decision::Permit
}

/// The rule that refuses at the guard, the agent's side, the worker and the handle, or "" if none does.
fn refusals(
    operation: &Operation,
    install: Option<&str>,
    capabilities: &Capabilities,
) -> [String; 4] {
    let policy = Policy {
        package_install: install.map(|json| from_json(json).unwrap()),
        ..Policy::default()
    };
    let target = Target { name: "Lab", capabilities, settings: &Settings::default() };
    [
        Checkpoint::Guard,
        Checkpoint::Agent(target.settings),
        Checkpoint::Worker(target),
        Checkpoint::Handle(target),
    ]
    .map(|checkpoint| match authorize(operation, &policy, checkpoint) {
        Decision::Refuse(reason) => reason.rule(),
        _ => String::new(),
    })
}

fn installing(ecosystem: &str, timeout: Option<f64>) -> Policy {
    let install =
        InstallPolicy { timeout, ecosystems: vec![ecosystem.into()], ..InstallPolicy::default() };
    Policy { package_install: Some(install), timeout: Some(7.0), ..Policy::default() }
}

#[test]
fn languages_gate_code_and_nothing_else() {
    let none = Policy { languages: Some(vec![]), ..Policy::default() };
    let python = Policy { languages: Some(vec!["python".into()]), ..Policy::default() };
    assert!(permits(&Policy::default(), "execute_code", Some("cobol")));
    assert!(permits(&python, "execute_code", None));
    assert!(!permits(&python, "execute_code", Some("Python")));
    assert!(!permits(&python, "execute_code", Some("")));
    assert!(!permits(&none, "execute_code", None));
    for operation in ["execute_command", "upload_file", "download_file", "destroy"] {
        assert!(permits(&none, operation, Some("cobol")));
    }
}

#[test]
fn installs_need_their_ecosystem() {
    assert!(!permits(&Policy::default(), "install_packages", None));
    assert!(permits(&installing("python", None), "install_packages", None));
    assert!(!permits(&installing("node", None), "install_packages", None));
    assert!(permits(&installing("node", None), "install_packages", Some("node")));
}

#[test]
fn only_installs_get_the_install_timeout() {
    let limit = |name, timeout| {
        operation(name, None, "a").time_limit(&installing("python", timeout)).seconds
    };
    assert_eq!(limit("install_packages", Some(300.0)), 300.0);
    assert_eq!(limit("execute_code", Some(300.0)), 7.0);
    assert_eq!(limit("install_packages", None), 7.0);
}

#[test]
fn an_unknown_operation_is_denied_everywhere() {
    assert_eq!(
        refusals(&operation("mount", None, "a"), Some("{}"), &Capabilities::default()),
        ["the guard"; 4]
    );
}

#[test]
fn each_checkpoint_refuses_what_it_can_know_of() {
    let python = Capabilities { package_install: true, ..Capabilities::default() };
    let guard = "the guard";
    let deny = "package_install.deny";
    let age = "package_install.min_release_age";
    for (ecosystem, spec, install, expected) in [
        ("python", "a", Some("{}"), [""; 4]),
        ("python", "a", None, [guard, guard, guard, ""]),
        ("node", "a", Some("{}"), [guard; 4]),
        ("python", "A", Some(r#"{"deny": {"python": ["a"]}}"#), [guard; 4]),
        ("python", "b", Some(r#"{"allow": {"python": ["a"]}}"#), [guard; 4]),
        ("python", "-e", Some("{}"), ["", "the baseline", "the baseline", "the baseline"]),
        (
            "python",
            "a.zip",
            Some("{}"),
            ["", "the python rule", "the python rule", "the python rule"],
        ),
        (
            "node",
            "a",
            Some(r#"{"ecosystems": ["node"]}"#),
            ["", "", "package_installers", "package_installers"],
        ),
        ("python", "a", Some(r#"{"deny": {"python": ["a<2"]}}"#), ["", "", deny, deny]),
        ("python", "a", Some(r#"{"min_release_age": "1d"}"#), ["", "", age, age]),
    ] {
        let install_it = operation("install_packages", Some(ecosystem), spec);
        assert_eq!(refusals(&install_it, install, &python), expected, "{spec} {install:?}");
    }
}

#[test]
fn a_handle_needs_each_capability() {
    let settings = Settings::default();
    let capabilities = Capabilities::default();
    let handle = Checkpoint::Handle(Target {
        name: "Lab",
        capabilities: &capabilities,
        settings: &settings,
    });
    for (name, capability) in [
        ("execute_code", Capability::Language("python".into())),
        ("execute_command", Capability::Shell),
        ("upload_file", Capability::Files),
        ("download_file", Capability::Files),
    ] {
        let refusal = Decision::Refuse(Reason::Undeclared { provider: "Lab".into(), capability });
        assert_eq!(authorize(&operation(name, None, "a"), &Policy::default(), handle), refusal);
    }
}

#[test]
fn the_operators_rule_is_asked_only_of_what_passes_all_else() {
    let settings: Settings = from_json(r#"{"package_rules": {"python": "acme.Rule"}}"#).unwrap();
    let decide = |spec| {
        authorize(
            &operation("install_packages", None, spec),
            &installing("python", None),
            Checkpoint::Agent(&settings),
        )
    };
    assert_eq!(decide("a"), Decision::AskRule("acme.Rule".into()));
    assert!(matches!(decide("-e"), Decision::Refuse(Reason::BadSpec(_))));
}

#[test]
fn paths_stay_in_the_workspace() {
    let map = |path| WorkspacePath::new(path, "/workspace");
    for (path, relative) in [
        ("a/./b//c", "a/b/c"),
        ("/workspace/z", "z"),
        ("/workspaces/z", "workspaces/z"),
        ("a/../b", "b"),
    ] {
        assert_eq!(map(path).unwrap().as_str(), relative);
    }
    for path in ["..", "a/../../b", "/workspace/../etc/passwd"] {
        assert!(matches!(map(path), Err(Error::Policy(_))), "{path}");
    }
    assert!(matches!(map("/workspace"), Err(Error::IsADirectory(_))));
    assert!(matches!(map("a\0b"), Err(Error::Invalid(_))));
}
