//! The `node` rule: what npm 10 and 11 both read as a name with a version, a range or a tag.

use crate::ecosystems::Rejection;
use crate::text::pattern;

const MAX_NAME_CHARS: usize = 214;
/// npm's semver gives up on versions of over 256 characters.
const MAX_SELECTOR_CHARS: usize = 200;
const RESERVED_NAMES: [&str; 2] = ["node_modules", "favicon.ico"];

const ARCHIVE: Rejection =
    "a tarball suffix makes npm read a local file; write the package's name in the registry";
const LOCATION: Rejection = "a folder, URL, repository or alias cannot be installed; write name \
     or @org/name as the registry has it";
const PYTHON_STYLE: Rejection = "npm puts an at sign before the version, as in name@1.2.3";
const NAME: Rejection = "that is not a name that npm accepts; write name or @org/name in ASCII \
     letters, digits, dots, dashes and underscores";
const SELECTOR: Rejection = "after the at sign comes one version, range or tag; write \
     name@1.2.3, name@^1.2, name@1||2 or name@next";

/// A request for a registry package.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Request<'a> {
    /// The package's name, with its scope.
    pub name: &'a str,
    /// The version, range or tag.
    pub selector: Option<&'a str>,
}

impl Request<'_> {
    /// The one version that will do, if there is only one.
    pub fn pin(&self) -> Option<String> {
        let version = self.selector?.trim_start_matches(['=', 'v']);
        let release = version.split(['-', '+']).next()?;
        let is_exact = release.split('.').filter(|part| part.parse::<u64>().is_ok()).count() == 3;
        (is_exact && is_comparator(version)).then(|| version.to_owned())
    }
}

/// Whether npm would read `selector` as a folder, a file, a URL or a repository.
pub fn is_location(selector: &str) -> bool {
    selector.contains(['/', ':', '\\'])
        || selector.starts_with('.')
        || looks_like_a_tarball(selector)
}

/// Whether `range` is wholly a semver range, which may have spaces.
pub fn is_range(range: &str) -> bool {
    range.split("||").all(|set| {
        let mut comparators = set.split_whitespace().filter(|word| *word != "-").peekable();
        comparators.peek().is_some() && comparators.all(is_comparator)
    })
}

/// Reads `spec`, or says why npm would not look for it in the registry.
pub fn parse(spec: &str) -> Result<Request<'_>, Rejection> {
    let (name, selector) = split_selector(spec);
    let is_scoped = name.starts_with('@');
    if spec.contains([':', '\\'])
        || name.matches('/').count() > usize::from(is_scoped)
        || selector.is_some_and(|selector| selector.contains('/') || selector.starts_with('.'))
    {
        Err(LOCATION)
    } else if (!is_scoped && looks_like_a_tarball(name))
        || selector.is_some_and(looks_like_a_tarball)
    {
        Err(ARCHIVE)
    } else if name.contains(['=', '<', '>', '^']) {
        Err(PYTHON_STYLE)
    } else if !is_name(name) {
        Err(NAME)
    } else if !selector.is_none_or(is_selector) {
        Err(SELECTOR)
    } else {
        Ok(Request { name, selector })
    }
}

/// Splits `spec` at the first at sign that does not open a scope.
pub fn split_selector(spec: &str) -> (&str, Option<&str>) {
    match spec.match_indices('@').find(|(position, _)| *position > 0) {
        Some((position, _)) => {
            let (name, selector) = spec.split_at(position);
            (name, selector.strip_prefix('@'))
        }
        None => (spec, None),
    }
}

/// Whether `name` is a package name, scoped or not.
pub fn is_name(name: &str) -> bool {
    name.len() <= MAX_NAME_CHARS
        && if name.starts_with('@') {
            pattern!(r"^@[A-Za-z0-9_-][A-Za-z0-9._-]*/[A-Za-z0-9_-][A-Za-z0-9._-]*$").is_match(name)
        } else {
            is_tag(name) && !RESERVED_NAMES.iter().any(|word| word.eq_ignore_ascii_case(name))
        }
}

fn is_tag(text: &str) -> bool {
    pattern!(r"^[A-Za-z0-9][A-Za-z0-9._-]*$").is_match(text)
}

fn is_selector(selector: &str) -> bool {
    selector.len() <= MAX_SELECTOR_CHARS
        && (is_tag(selector) || selector.split("||").all(is_comparator))
}

/// One operator and one version, which may be partial. Semver libraries skip what they cannot
/// read in a range, so they cannot tell a valid one from `>=17<19`.
fn is_comparator(comparator: &str) -> bool {
    // Numbers of over 15 digits may not be exact in JavaScript, and npm refuses those.
    pattern!(
        r"(?x)^ (>=|<=|~>|[<>=^~])? v? (
            [xX*] (\.[xX*]){0,2}
          | [0-9]{1,15} (\.[xX*]){0,2}
          | [0-9]{1,15} \.[0-9]{1,15} (\.[xX*])?
          | [0-9]{1,15} (\.[0-9]{1,15}){2}
            (-[A-Za-z0-9-]+ (\.[A-Za-z0-9-]+)*)? (\+[A-Za-z0-9-]+ (\.[A-Za-z0-9-]+)*)?
        )$"
    )
    .is_match(comparator)
}

/// npm 10 lets any character stand for the second dot of `.tar.gz`.
pub(super) fn looks_like_a_tarball(text: &str) -> bool {
    pattern!(r"(?is)\.(tgz|tar|tar.gz)$").is_match(text)
}
