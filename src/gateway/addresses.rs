//! The registries' own addresses, under which the gateway answers installers.

use percent_encoding::percent_decode_str;
use url::Url;

use crate::config::{Registries, Settings};
use crate::ecosystems::address::{is_loopback, may_hold_a_token};
use crate::ecosystems::registry::{Layout, Route};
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
    pub(super) subject: Subject,
    /// Its path, if it is on a host that is no index's.
    pub(super) foreign_path: Option<String>,
}

#[derive(Debug)]
pub(super) enum Subject {
    /// A package's page, or one of its files.
    Package(Route),
    /// The page of one release, by its name and its version.
    Release(String, String),
    /// The file at this path, of an index that has one list for all names.
    Catalogue(String),
}

impl Located {
    /// The package that it is about, unless it is for a list of all.
    pub fn package(&self) -> Option<&str> {
        match &self.subject {
            Subject::Package(Route { name, .. }) | Subject::Release(name, _) => Some(name),
            Subject::Catalogue(_) => None,
        }
    }

    /// Whether it is for a file or its metadata, and not a page.
    pub fn is_file(&self) -> bool {
        matches!(&self.subject, Subject::Package(route) if route.filename.is_some())
    }
}

/// The addresses of the indexes of `ecosystem`. The first is the one that installers are told, which passes `can_be_told`.
fn listed(settings: &Settings, ecosystem: &str, can_be_told: fn(&Url) -> bool) -> Vec<Url> {
    let registries = settings.package_registries.get(ecosystem).into_iter();
    let mut registries = Vec::from_iter(registries.flat_map(Registries::as_slice));
    // Any of them answers for all, but a lock file should not have one that serves only some names.
    registries.sort_by_key(|registry| registry.packages.is_some());
    let urls = registries.into_iter().flat_map(|registry| registry.addresses().unwrap_or_default());
    let stand_in = Url::parse(&format!("https://{ecosystem}.gateway.invalid/")).ok();
    let mut urls =
        Vec::from_iter(urls.map(super::upstream::http::without_credentials).chain(stand_in));
    urls.sort_by_key(|url| may_hold_a_token(url) || !can_be_told(url));
    urls
}

impl Addresses {
    /// Those of the `permitted` ecosystems, for installers that an agent starts. Its loopback is the sandbox's own.
    pub fn for_commands(settings: &Settings, permitted: &[String]) -> Self {
        let of = |name: &String| {
            let ecosystem = ecosystems::named(name).filter(|_| settings.has_gateway(name))?;
            // A command has no such installer, and a catalogue is made for one request.
            ecosystem.tooling().fetched_installer().is_none().then_some(())?;
            Some((ecosystem, listed(settings, name, |url| !is_loopback(url))))
        };
        Self { indexes: permitted.iter().filter_map(of).collect() }
    }

    /// Those of one install. They also stand in for the `public` index, which a tool may ask whatever it is told.
    pub fn for_install(
        settings: &Settings,
        ecosystem: &'static dyn Ecosystem,
        public: Option<Url>,
    ) -> Self {
        let urls = listed(settings, ecosystem.name(), |_| true).into_iter().chain(public);
        Self { indexes: vec![(ecosystem, urls.collect())] }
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
        let located = |ecosystem, index: &Url, subject| Located {
            ecosystem,
            index: index.clone(),
            subject,
            foreign_path: None,
        };
        let file = || {
            self.told().find_map(|(ecosystem, index)| {
                let subject = Subject::Package(ecosystem.protocol().route_file(&path)?);
                let is_known = on_host.clone().any(|(own, _)| own.name() == ecosystem.name());
                let foreign_path = (!is_known).then(|| path.to_string());
                Some(Located { foreign_path, ..located(ecosystem, index, subject) })
            })
        };
        let below_an_index = || {
            let (ecosystem, index) = above.max_by_key(|(_, index)| index.path().len())?;
            // Pipenv adds a slash to an index's address even if that ends with one.
            let rest = url.path().strip_prefix(index.path())?.trim_start_matches('/');
            let rest = percent_decode_str(rest).decode_utf8().ok()?;
            let from_root = format!("/{rest}");
            let file = ecosystem.protocol().route_file(&from_root).map(Subject::Package);
            let page = || match ecosystem.protocol().layout() {
                Layout::Pages(paged) => Some(Subject::Package(Route {
                    name: paged.page_name(&rest)?,
                    filename: None,
                    is_metadata: false,
                })),
                Layout::Catalogue(catalogue) => catalogue
                    .is_asked_for(&from_root)
                    .then(|| Subject::Catalogue(from_root.clone())),
            };
            Some(located(ecosystem, index, file.or_else(page)?))
        };
        let release = || {
            on_host.clone().find_map(|(ecosystem, index)| {
                let Layout::Pages(paged) = ecosystem.protocol().layout() else { return None };
                let (name, version) = paged.release_at(index, url)?;
                Some(located(ecosystem, index, Subject::Release(name, version)))
            })
        };
        below_an_index().or_else(release).or_else(file)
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
        Addresses::for_commands(&settings, &["python".into(), "node".into()])
    }

    #[test]
    fn installers_are_told_an_address_that_they_can_reach_and_never_a_login() {
        let addresses = addresses();

        let told = Vec::from_iter(addresses.told().map(|(_, url)| url.as_str()));

        assert_eq!(told, ["https://public.example.com/simple/", "https://node.gateway.invalid/"]);
        assert!(addresses.all().all(|url| !url.as_str().contains("secret")));
    }

    #[test]
    fn an_address_that_may_hold_a_token_is_not_told() {
        let registries =
            json!({"python": {"url": "https://hosted.example.com/k3JxT9aQw2LmZ8/acme/simple/"}});
        let settings = serde_json::from_value(json!({"package_registries": registries})).unwrap();

        let addresses =
            Addresses::for_install(&settings, ecosystems::named("python").unwrap(), None);

        assert_eq!(addresses.told().next().unwrap().1.as_str(), "https://python.gateway.invalid/");
    }

    #[test]
    fn a_page_is_known_only_at_an_index_and_a_file_anywhere() {
        let addresses = addresses();
        for (url, expected) in [
            ("https://public.example.com/simple/My_Lib/", Some("my-lib page")),
            ("https://private.example.com/simple/lib", Some("lib page")),
            ("https://public.example.com/simple//lib/", Some("lib page")),
            ("https://node.gateway.invalid/@acme%2flib", Some("@acme/lib page")),
            ("https://mirror.example.com/files/a_b-1.0.tar.gz", Some("a-b file")),
            (
                "https://files.example.com/ab/lib-1%2Bcpu-py3-none-any.whl.metadata",
                Some("lib foreign"),
            ),
            ("https://other.example.com/npm/@acme/lib/-/lib-1.0.0.tgz", Some("@acme/lib foreign")),
            ("https://other.example.com/lib/-/other-1.0.0.tgz", Some("lib foreign")),
            ("https://public.example.com/pypi/My_Lib/1.0%2Bcpu/json", Some("my-lib 1.0+cpu")),
            ("https://other.example.com/pypi/lib/1.0/json", None),
            ("https://other.example.com/simple/lib/", None),
            ("http://public.example.com/simple/lib/", None),
            ("https://public.example.com/simple/", None),
            ("https://public.example.com/simple/..%2fadmin/", None),
            ("https://other.example.com/archive/main.tar.gz", None),
        ] {
            let found = addresses.locate(&url.parse().unwrap()).map(|found| match found.subject {
                Subject::Package(route) => {
                    let kind = if route.filename.is_none() { "page" } else { "file" };
                    format!("{} {}", route.name, found.foreign_path.map_or(kind, |_| "foreign"))
                }
                Subject::Release(name, version) => format!("{name} {version}"),
                Subject::Catalogue(path) => path,
            });
            assert_eq!(found.as_deref(), expected, "{url}");
        }
    }
}
