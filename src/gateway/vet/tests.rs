//! Whole decisions, from a policy, a sandbox's word and pages.

use std::sync::Arc;

use serde_json::{Value, json};

use super::filter::ReleaseFilter;
use super::needs::{Inspected, Needs, View};
use super::page::{Dates, releases};
use super::vetting::Vetting;
use crate::ecosystems::plan::Plan;
use crate::ecosystems::registry::{Contents, Hide, RawPage, Release};
use crate::gateway::budget::Work;
use crate::gateway::refusal::Refusal;

fn needs(policy: Value, specs: &[&str], survey: Value) -> Needs {
    let ecosystem = crate::ecosystems::named("python").unwrap();
    let rules = ReleaseFilter {
        ecosystem,
        policy: serde_json::from_value(policy).unwrap(),
        revoked: Default::default(),
    };
    let plan = Plan { specs: specs.iter().map(ToString::to_string).collect(), ..Plan::default() };
    let vetting =
        Vetting::new(rules, Arc::new(plan), serde_json::from_value(survey).unwrap(), false);
    let needs = Needs::new(Arc::new(vetting), &Work::new(Arc::default()).allowance());
    assert_eq!(needs.seed(), Ok(None));
    needs
}

fn only(name: &str) -> Value {
    json!({"allow": {"python": [name]}})
}

fn read(needs: &Needs, release: &str, requires: &[&str]) -> Result<Inspected, Refusal> {
    let (name, version) = release.split_once(' ').unwrap();
    let dependencies = requires.iter().filter_map(|line| needs.vetting.dependency(line)).collect();
    needs.inspect(name, version, Ok(Contents { dependencies, ..Contents::default() }), None)
}

fn forbidden(inspected: Result<Inspected, Refusal>) -> String {
    match inspected {
        Ok(Inspected::Forbidden(direct)) => format!("{} {}", direct.0.name, direct.0.version),
        other => format!("{other:?}"),
    }
}

/// The page of `lib`, with one wheel for each version and its age in days.
fn page(files: &[(&str, Option<i64>)]) -> RawPage {
    let file = |(version, age): &(&str, Option<i64>)| {
        let filename = format!("lib-{version}-py3-none-any.whl");
        let date =
            age.map(|days| jiff::Timestamp::now() - jiff::SignedDuration::from_hours(24 * days));
        let hash = crate::ecosystems::Digest::sha256_of(filename.as_bytes()).unwrap().hex();
        json!({"filename": filename, "url": filename, "hashes": {"sha256": hash}, "upload-time": date})
    };
    let body = json!({"files": Vec::from_iter(files.iter().map(file))}).to_string().into_bytes();
    RawPage { url: "http://mirror.example.com/lib/".parse().unwrap(), is_json: true, body }
}

fn filtered(needs: &Needs, files: &[(&str, Option<i64>)], dates: Dates) -> Option<Vec<Release>> {
    let page = needs.vetting.reading("lib").filter(|| Ok(page(files)), true, dates).unwrap()?;
    Some(releases(&page.files))
}

fn hidden(policy: Value, files: &[(&str, Option<i64>)], dates: Dates) -> Option<Vec<Option<Hide>>> {
    let releases = filtered(&needs(policy, &["lib"], json!({})), files, dates)?;
    Some(releases.into_iter().map(|release| release.hidden).collect())
}

#[test]
fn each_rule_hides_its_own_releases() {
    let policy = json!({
        "deny": {"python": ["lib==1"]},
        "min_release_age": "7d",
        "min_release_age_exempt": {"python": ["lib==5"]},
    });
    let files = [("1", Some(90)), ("2", Some(90)), ("3", None), ("4", Some(1)), ("5", Some(1))];

    let expected = [
        Some(Hide::Denied(crate::ecosystems::registry::Denial::Deny("lib==1".into()))),
        None,
        Some(Hide::NoDate),
        Some(Hide::TooYoung("7d".into())),
        None,
    ];
    assert_eq!(hidden(policy, &files, Dates::Own).unwrap(), expected);
}

#[test]
fn a_project_is_as_old_as_its_first_file() {
    let policy = || json!({"min_project_age": "30d"});
    assert_eq!(
        hidden(policy(), &[("1", Some(40)), ("2", Some(1))], Dates::Own).unwrap(),
        [None, None]
    );
    assert_eq!(
        hidden(policy(), &[("1", Some(20))], Dates::Own).unwrap(),
        [Some(Hide::YoungProject("30d".into()))]
    );
}

#[test]
fn a_date_that_a_page_lacks_is_borrowed_by_the_files_hash() {
    let (policy, files) = (|| json!({"min_release_age": "7d"}), [("1", None), ("2", None)]);
    assert_eq!(hidden(policy(), &files, Dates::Elsewhere), None);

    let borrowed = Dates::Borrowed(page(&[("1", Some(90))]));

    assert_eq!(hidden(policy(), &files, borrowed).unwrap(), [None, Some(Hide::NoDate)]);
}

#[test]
fn a_dependency_comes_into_scope_once_a_permitted_release_is_read() {
    let needs = needs(only("app"), &["app"], json!({}));
    assert!(needs.covers("app", Some("1")) && !needs.covers("lib", None));

    read(&needs, "app 1", &["lib<2", "docs; extra == 'docs'"]).unwrap();

    assert!(needs.covers("lib", Some("1")) && needs.is_only_a_dependency("lib"));
    assert!(!needs.covers("lib", Some("2")) && !needs.covers("docs", None));
    assert!(needs.vetting.permitted_specs("lib", &[], true).is_empty());
}

#[test]
fn the_sandboxs_word_only_says_what_to_look_up() {
    let claim = json!({"installed": [{"name": "app", "version": "1", "requires": ["forged"]}]});
    let needs = needs(only("app"), &["app"], claim);
    assert!(needs.graph(View::Wanted).needs("forged", None) && !needs.covers("forged", None));
    assert_eq!(needs.lookups(View::Scope, Some("unrelated")), []);

    let lookup = needs.lookups(View::Scope, Some("forged")).pop().unwrap();
    assert_eq!((lookup.name.as_str(), lookup.selector.as_str()), ("app", "1"));
    let truth = Vec::from_iter(needs.vetting.dependency("lib"));
    needs.learn(View::Scope, lookup, Some(("1".into(), truth))).unwrap();

    assert!(needs.covers("lib", None) && !needs.covers("forged", None));
    assert_eq!(needs.lookups(View::Scope, Some("forged")), []);
}

#[test]
fn a_locked_release_that_is_hidden_widens_the_scope_only_as_its_nearest_would() {
    let policy = json!({"allow": {"python": ["lib"]}, "deny": {"python": ["lib==2"]}});
    let needs = needs(policy, &["lib<3"], json!({"locked": [["lib", "2"]]}));
    let releases = filtered(&needs, &[("1", None), ("2", None), ("3", None)], Dates::Own).unwrap();

    let lookup = needs.lookups(View::Scope, None).pop().unwrap();

    assert_eq!(needs.release_for(View::Scope, &lookup, &releases).unwrap().version, "1");
}

#[test]
fn the_release_that_leads_to_a_url_is_the_one_that_is_hidden() {
    let (url, by_extra) = ("z @ https://mirror.example.com/z.whl", "z @ file:///z ; extra == 'x'");
    let fresh = || needs(json!({}), &["app"], json!({}));
    assert_eq!(forbidden(read(&fresh(), "app 1", &[url])), "app 1");

    let run = fresh();
    read(&run, "lib 1", &[by_extra]).unwrap();
    assert_eq!(forbidden(read(&run, "app 1", &["lib[x]"])), "lib 1");
    assert_eq!(read(&run, "other 1", &[]), Err(Refusal::NothingLeft));

    // An installed release cannot be hidden, so the one that needs its extra is.
    let installed = json!({"installed": [{"name": "lib", "version": "1", "requires": [by_extra]}]});
    assert_eq!(
        forbidden(read(&needs(json!({}), &["app"], installed), "app 1", &["lib[x]"])),
        "app 1"
    );
}

#[test]
fn an_install_relies_only_on_the_installed_releases_that_it_needs() {
    let package =
        |name, requires: &[&str]| json!({"name": name, "version": "1", "requires": requires});
    let installed = [package("App", &["lib"]), package("lib", &[]), package("other", &[])];

    let relied_on = needs(json!({}), &["app"], json!({"installed": installed})).relied_on();

    assert_eq!(relied_on, [("app".into(), "1".into()), ("lib".into(), "1".into())]);
}
