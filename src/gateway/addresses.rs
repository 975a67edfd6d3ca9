//! The registries' own addresses, under which the gateway answers installers that an agent starts.

use percent_encoding::percent_decode_str;
use url::Url;

use crate::config::Settings;
use crate::ecosystems::registry::{Layout, Route, is_loopback};
use crate::ecosystems::{self, Ecosystem};

/// The addresses of the indexes that one policy permits.
pub struct Addresses {
    /// Each ecosystem's, the one that installers are told first.
    indexes: Vec<(&'static dyn Ecosystem, Vec<Url>)>,
}

/// What a request is for.
#[derive(Debug)]
pub struct Located {
    /// Its ecosystem.
    pub ecosystem: &'static dyn Ecosystem,
    /// The address of its index, as the installer knows that.
    pub index: Url,
    pub(super) route: Route,
    /// Its path, if it is on a host that is no index's.
    pub(super) foreign_path: Option<String>,
}

impl Located {
    /// Whether it is for a file or its metadata, and not a page.
    pub fn is_file(&self) -> bool {
        self.route.filename.is_some()
    }
}

impl Addresses {
    /// Those of the `permitted` ecosystems.
    pub fn new(settings: &Settings, permitted: &[String]) -> Self {
        let of = |name: &String| {
            let ecosystem = ecosystems::named(name)?;
            let mut registries = Vec::from_iter(settings.package_registries.get(name)?.as_slice());
            // Any of them answers for all, but a lock file should not have one that serves only some names.
            registries.sort_by_key(|registry| registry.packages.is_some());
            let listed =
                registries.iter().flat_map(|registry| registry.addresses().unwrap_or_default());
            let stand_in = Url::parse(&format!("https://{name}.gateway.invalid/")).ok()?;
            let reachable = listed.filter(|url| !is_loopback(url)).chain([stand_in]);
            Some((ecosystem, reachable.map(super::upstream::http::without_credentials).collect()))
        };
        Self { indexes: permitted.iter().filter_map(of).collect() }
    }

    /// Each ecosystem, with the address that its installers are told.
    pub fn told(&self) -> impl Iterator<Item = (&'static dyn Ecosystem, &Url)> {
        self.indexes.iter().filter_map(|(ecosystem, urls)| Some((*ecosystem, urls.first()?)))
    }

    /// Every address.
    pub fn all(&self) -> impl Iterator<Item = &Url> {
        self.indexes.iter().flat_map(|(_, urls)| urls)
    }

    /// A page is known only at an index's address, or a private name could be answered from a public index.
    pub fn locate(&self, url: &Url) -> Option<Located> {
        let path = percent_decode_str(url.path()).decode_utf8().ok()?;
        let candidates = self
            .indexes
            .iter()
            .flat_map(|(ecosystem, urls)| urls.iter().map(|index| (*ecosystem, index)));
        let on_host = candidates.filter(|(_, index)| index.origin() == url.origin());
        let above = on_host.clone().filter(|(_, index)| url.path().starts_with(index.path()));
        let file = || {
            self.told().find_map(|(ecosystem, index)| {
                let route = ecosystem.protocol().route_file(&path)?;
                let is_known = on_host.clone().any(|(own, _)| own.name() == ecosystem.name());
                let foreign_path = (!is_known).then(|| path.to_string());
                Some(Located { ecosystem, index: index.clone(), route, foreign_path })
            })
        };
        let below_an_index = || {
            let (ecosystem, index) = above.max_by_key(|(_, index)| index.path().len())?;
            let rest =
                percent_decode_str(url.path().strip_prefix(index.path())?).decode_utf8().ok()?;
            let Layout::Pages(paged) = ecosystem.protocol().layout() else { return None };
            let page = || {
                Some(Route { name: paged.page_name(&rest)?, filename: None, is_metadata: false })
            };
            let route = ecosystem.protocol().route_file(&format!("/{rest}")).or_else(page)?;
            Some(Located { ecosystem, index: index.clone(), route, foreign_path: None })
        };
        below_an_index().or_else(file)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn addresses() -> Addresses {
        let registries = json!({
            "python": [
                {"url": "https://ci:secret@private.example.com/simple/", "packages": ["acme-*"]},
                {"url": "https://mirror.example.com/simple/", "mirror_of": ["https://public.example.com/simple"]},
            ],
            "node": {"url": "http://127.0.0.1:4873/"},
        });
        let settings = serde_json::from_value(json!({"package_registries": registries})).unwrap();
        Addresses::new(&settings, &["python".into(), "node".into()])
    }

    #[test]
    fn installers_are_told_an_address_that_they_can_reach_and_never_a_login() {
        let addresses = addresses();

        let told = Vec::from_iter(addresses.told().map(|(_, url)| url.as_str()));

        assert_eq!(told, ["https://public.example.com/simple/", "https://node.gateway.invalid/"]);
        assert!(addresses.all().all(|url| !url.as_str().contains("secret")));
    }

    #[test]
    fn a_page_is_known_only_at_an_index_and_a_file_anywhere() {
        let addresses = addresses();
        for (url, expected) in [
            ("https://public.example.com/simple/My_Lib/", Some("my-lib page")),
            ("https://private.example.com/simple/lib", Some("lib page")),
            ("https://node.gateway.invalid/@acme%2flib", Some("@acme/lib page")),
            ("https://mirror.example.com/files/a_b-1.0.tar.gz", Some("a-b file")),
            (
                "https://files.example.com/ab/lib-1%2Bcpu-py3-none-any.whl.metadata",
                Some("lib foreign"),
            ),
            ("https://other.example.com/npm/@acme/lib/-/lib-1.0.0.tgz", Some("@acme/lib foreign")),
            ("https://other.example.com/lib/-/other-1.0.0.tgz", Some("lib foreign")),
            ("https://other.example.com/simple/lib/", None),
            ("http://public.example.com/simple/lib/", None),
            ("https://public.example.com/simple/", None),
            ("https://public.example.com/simple/..%2fadmin/", None),
            ("https://other.example.com/archive/main.tar.gz", None),
        ] {
            let found = addresses.locate(&url.parse().unwrap()).map(|found| {
                let kind = if found.route.filename.is_none() { "page" } else { "file" };
                format!("{} {}", found.route.name, found.foreign_path.map_or(kind, |_| "foreign"))
            });
            assert_eq!(found.as_deref(), expected, "{url}");
        }
    }
}
