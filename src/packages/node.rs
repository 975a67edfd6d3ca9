//! The `node` rule: what npm 10 and 11 both read as a name with a version, a range or a tag.

use super::Rejection;

const MAX_NAME_CHARS: usize = 214;
/// npm's semver gives up on versions of over 256 characters.
const MAX_SELECTOR_CHARS: usize = 200;
/// Longer numbers may not be exact in JavaScript, and npm refuses those.
const MAX_DIGITS: usize = 15;
const RESERVED_NAMES: [&str; 2] = ["node_modules", "favicon.ico"];
/// Longest first, so that a prefix never hides a longer operator.
const OPERATORS: [&str; 8] = [">=", "<=", "~>", ">", "<", "=", "^", "~"];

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
    let is_part = |part: &str| is_word(part) && !part.starts_with('.');
    name.len() <= MAX_NAME_CHARS
        && match name.strip_prefix('@') {
            Some(scoped) => {
                scoped.split_once('/').is_some_and(|(scope, rest)| is_part(scope) && is_part(rest))
            }
            None => {
                is_tag(name) && !RESERVED_NAMES.iter().any(|word| word.eq_ignore_ascii_case(name))
            }
        }
}

fn is_word(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

fn is_tag(text: &str) -> bool {
    is_word(text) && text.starts_with(|c: char| c.is_ascii_alphanumeric())
}

fn is_selector(selector: &str) -> bool {
    selector.len() <= MAX_SELECTOR_CHARS
        && (is_tag(selector) || selector.split("||").all(is_comparator))
}

/// One operator and one version, which may be partial. Semver libraries skip what they cannot
/// read in a range, so they cannot tell a valid one from `>=17<19`.
fn is_comparator(comparator: &str) -> bool {
    let version = OPERATORS
        .iter()
        .find_map(|operator| comparator.strip_prefix(operator))
        .unwrap_or(comparator);
    let version = version.strip_prefix('v').unwrap_or(version);
    let (version, build) = split_optional(version, '+');
    let (release, prerelease) = split_optional(version, '-');
    let is_number = |part: &&str| {
        (1..=MAX_DIGITS).contains(&part.len()) && part.bytes().all(|byte| byte.is_ascii_digit())
    };
    let are_identifiers = |text: &str| text.split('.').all(|id| is_word(id) && !id.contains('_'));
    let parts: Vec<_> = release.split('.').collect();
    let numbers = parts.iter().copied().take_while(is_number).count();
    parts.len() <= 3
        && parts.iter().skip(numbers).all(|part| matches!(*part, "x" | "X" | "*"))
        && [prerelease, build].into_iter().flatten().all(|ids| numbers == 3 && are_identifiers(ids))
}

fn split_optional(text: &str, separator: char) -> (&str, Option<&str>) {
    text.split_once(separator).map_or((text, None), |(before, after)| (before, Some(after)))
}

/// npm 10 lets any character stand for the second dot of `.tar.gz`.
fn looks_like_a_tarball(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    let is_tar_gz = text.strip_suffix("gz").is_some_and(|stem| {
        let mut stem = stem.chars();
        stem.next_back().is_some() && stem.as_str().ends_with(".tar")
    });
    is_tar_gz || text.ends_with(".tgz") || text.ends_with(".tar")
}
