//! The guard's decisions, time limits and workspace paths.
#![cfg(test)]

use ak_sandbox::error::Error;
use ak_sandbox::policy::guard::{Decision, Request, decide};
use ak_sandbox::policy::paths::WorkspacePath;
use ak_sandbox::policy::{InstallPolicy, Policy};

fn permits(policy: &Policy, operation: &str, kind: Option<&str>) -> bool {
    let mut request = Request { operation, ..Request::default() };
    (request.language, request.ecosystem) = (kind, kind);
    decide(&request, policy) == Decision::Permit
}

fn installing(ecosystem: &str, timeout: Option<f64>) -> Policy {
    let mut install = InstallPolicy { timeout, ..InstallPolicy::default() };
    install.ecosystems.push(ecosystem.into());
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
    assert_eq!(installing("python", Some(300.0)).effective_timeout("install_packages"), 300.0);
    assert_eq!(installing("python", Some(300.0)).effective_timeout("execute_code"), 7.0);
    assert_eq!(installing("python", None).effective_timeout("install_packages"), 7.0);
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
