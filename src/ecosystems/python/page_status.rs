//! What a project's page says of itself: the version of its format (PEP 629) and the project's status (PEP 792).

use html5gum::Tokenizer;
use serde::Deserialize;

use crate::ecosystems::registry::RawPage;

/// An HTML page has its `meta` tags in its head.
const MAX_HEAD_BYTES: usize = 16 * 1024;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct JsonPage {
    meta: Option<Meta>,
    project_status: Option<ProjectStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Meta {
    api_version: Option<String>,
    /// Where the first indexes that had a status put it.
    project_status: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ProjectStatus {
    #[serde(alias = "state")]
    status: Option<String>,
}

/// Why nothing on the page may be installed, if the page says so.
pub(super) fn refusal(raw: &RawPage) -> Option<&'static str> {
    let meta = if raw.is_json { of_json(&raw.body) } else { of_html(&raw.body) };
    let major =
        meta.api_version.and_then(|version| version.split('.').next()?.trim().parse::<u64>().ok());
    if major.is_some_and(|major| major > 1) {
        Some(
            "its page has an api-version above 1, whose format this gateway cannot vet; the operator must upgrade ak-sandbox or use another index",
        )
    } else if meta.project_status.is_some_and(|status| status.eq_ignore_ascii_case("quarantined")) {
        Some("the registry has quarantined the project as unsafe to use; choose another package")
    } else {
        None
    }
}

fn of_json(body: &[u8]) -> Meta {
    let page: JsonPage = serde_json::from_slice(body).unwrap_or_default();
    let meta = page.meta.unwrap_or_default();
    let project_status = page.project_status.and_then(|own| own.status).or(meta.project_status);
    Meta { project_status, ..meta }
}

fn of_html(body: &[u8]) -> Meta {
    let mut meta = Meta::default();
    for token in Tokenizer::new(body.get(..MAX_HEAD_BYTES).unwrap_or(body)).flatten() {
        let html5gum::Token::StartTag(tag) = token else { continue };
        let attribute = |name: &str| {
            tag.attributes
                .get(name.as_bytes())
                .map(|value| String::from_utf8_lossy(value).into_owned())
        };
        match attribute("name").as_deref() {
            Some("pypi:repository-version") => meta.api_version = attribute("content"),
            Some("pypi:project-status") => meta.project_status = attribute("content"),
            _ => {}
        }
    }
    meta
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_quarantine_or_a_later_major_version_refuses_a_page() {
        for (page, reason) in [
            (r#"{"meta": {"api-version": "1.4"}, "project-status": {"status": "archived"}}"#, None),
            (r#"{"meta": {"api-version": "2.0"}, "files": 7}"#, Some("api-version")),
            (r#"{"project-status": {"status": "quarantined"}, "files": []}"#, Some("quarantined")),
            (r#"{"meta": {"project-status": "quarantined"}}"#, Some("quarantined")),
            (r#"<meta name="pypi:repository-version" content="1.10">"#, None),
            (r#"<META content='2.0' NAME='pypi:repository-version'>"#, Some("api-version")),
            (r#"<meta name="pypi:project-status" content="quarantined">"#, Some("quarantined")),
        ] {
            let url = "https://mirror.example.com/".parse().unwrap();
            let raw =
                RawPage { body: page.as_bytes().to_vec(), is_json: page.starts_with('{'), url };

            let said = refusal(&raw);

            assert_eq!(said.is_some(), reason.is_some(), "{page}");
            assert!(said.unwrap_or_default().contains(reason.unwrap_or_default()), "{page}");
        }
    }
}
