//! How an index lists its packages: in a page for each name, or in one list for all.

use std::io::{self, Read, Write};

use url::Url;

use super::{Platform, RawPage, RegistryFile};

/// How an index lists its packages.
#[derive(Clone, Copy)]
pub enum Layout {
    /// It has a page for each name.
    Pages(&'static dyn PagedIndex),
    /// It has one list for all names.
    Catalogue(&'static dyn Catalogue),
}

/// An index that has a page for each name.
pub trait PagedIndex: Send + Sync {
    /// The `Accept` header of a request for a page.
    fn accept(&self) -> &'static str;

    /// The path of the page of package `name`, below the registry's URL.
    fn page_path(&self, name: &str) -> String;

    /// The package whose page is at that `path`.
    fn page_name(&self, path: &str) -> Option<String>;

    /// The name and the version of the release whose own page is at `url`, for the index at `index`.
    fn release_at(&self, _index: &Url, _url: &Url) -> Option<(String, String)> {
        None
    }

    /// That page's JSON, made from the last body of the package's filtered page, which is served at `page`.
    /// `best` is the file that stands for the release.
    fn release_page(&self, _body: &[u8], _page: &Url, _best: &RegistryFile) -> Option<Vec<u8>> {
        None
    }

    /// A path that a registry answers whatever packages it has.
    fn root_path(&self) -> &'static str;

    /// Packages that the answer at [`Self::root_path`] names, or `None` if it is not meant to name any.
    fn packages_at_root(&self, raw: &RawPage) -> Option<Vec<String>>;
}

/// An index that has one list for all names. The gateway cuts it into pages, filters those, and joins them again.
pub trait Catalogue: Send + Sync {
    /// The lists that together have every package for `platform`.
    fn lists(&self, platform: &Platform) -> Vec<List>;

    /// The most memory that [`Self::split`] takes.
    fn split_cost(&self) -> u64;

    /// Hands each entry of the file at `path` to `keep`, with its package's normalised name. It holds one at a time.
    ///
    /// A name's entries, one after another, are the page that [`super::Protocol::read_page`] gets.
    fn split(
        &self,
        path: &str,
        file: &mut dyn Read,
        keep: &mut dyn FnMut(&str, &[u8]) -> io::Result<()>,
    ) -> io::Result<()>;

    /// Whether an installer may ask for a list at `path`, in any form.
    fn is_asked_for(&self, path: &str) -> bool;

    /// The content type of the list at that `path`, or `None` if it is not served in that form.
    fn content_type(&self, path: &str) -> Option<&'static str>;

    /// Writes that list. Each call of `pages` reads the first bodies of the filtered pages, one after another.
    fn join(
        &self,
        path: &str,
        pages: &dyn Fn() -> Box<dyn Read>,
        list: &mut dyn Write,
    ) -> io::Result<()>;
}

/// One of the lists of a [`Catalogue`].
pub struct List {
    /// Where an index may have it, below its URL, the best form first.
    pub paths: Vec<String>,
    /// Whether an index that lacks it is no index.
    pub is_required: bool,
}
