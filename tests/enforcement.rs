//! What a provider holds of a policy, and what a stock worker may be sent.
#![cfg(test)]

use std::sync::Arc;

use ak_sandbox::config::{Egress, Policy, Profile, Settings, from_json};
use ak_sandbox::policy::{Capabilities, Enforcement, Operation, Standing, needs_our_worker};
use ak_sandbox::providers::Backend;

fn without_runner(network_egress: Egress, strict: bool) -> Enforcement {
    let policy = Policy { network_egress, strict, ..Policy::default() };
    let settings = Arc::new(Settings { resident_runner: false, ..Settings::default() });
    Enforcement {
        proxy: None,
        backend_claims: None,
        gaps: Some((Backend::named("docker").unwrap().gaps)(&settings, &policy)),
        capabilities: Some(Capabilities { policy_network: true, ..Capabilities::default() }),
        profile: Profile { policy, settings, ..Profile::default() },
    }
}

#[test]
fn a_gap_is_an_error_under_strict_and_never_claimed_as_enforced() {
    let holds_egress = |report: Enforcement| {
        report
            .claims()
            .iter()
            .find(|claim| claim.text.starts_with("network_egress"))
            .unwrap()
            .standing
            == Standing::Enforced
    };
    assert!(without_runner(Egress::Allowlist, true).require().is_err());
    assert!(without_runner(Egress::Allowlist, false).require().is_ok());
    assert!(!holds_egress(without_runner(Egress::Allowlist, false)));
    assert!(holds_egress(without_runner(Egress::Deny, false)));
}

#[test]
fn a_stock_worker_gets_only_what_it_would_do_right() {
    let install = Operation::InstallPackages { ecosystem: "python".into(), specs: Ok(vec![]) };
    for (settings, rules, operation, needs_ours) in [
        ("{}", r#"{"timeout": 5}"#, &install, false),
        ("{}", r#"{"min_release_age": "1d"}"#, &install, true),
        ("{}", r#"{"deny": {"python": ["a"]}}"#, &Operation::ExecuteCommand, false),
        (r#"{"package_installers": {"python": ["uv"]}}"#, "{}", &install, true),
        (
            r#"{"max_output_bytes": 1, "automount_service_account_token": true}"#,
            "{}",
            &install,
            false,
        ),
        (r#"{"automount_service_account_token": false}"#, "{}", &Operation::ExecuteCommand, true),
        (r#"{"automount_service_account_token": false}"#, "{}", &Operation::Destroy, false),
    ] {
        let policy =
            Policy { package_install: Some(from_json(rules).unwrap()), ..Policy::default() };
        let profile = Profile {
            policy,
            settings: Arc::new(from_json(settings).unwrap()),
            ..Profile::default()
        };
        let need = needs_our_worker(operation, &profile, &Settings::default());
        assert_eq!(need.is_some(), needs_ours, "{settings} {rules} {operation:?}");
    }
}
