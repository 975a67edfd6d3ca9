//! The `python` rule: the part of PEP 508 that pip and uv both read as a registry requirement.

use std::str::FromStr;

use pep440_rs::{Operator, VersionSpecifier};

use crate::ecosystems::Rejection;
use crate::text::pattern;

const ARCHIVE: Rejection =
    "an archive suffix makes pip read a local file; write the package's name in the registry";
const DIRECT_REFERENCE: Rejection =
    "an at sign makes a direct reference, not a version; pin with ==, as in name==1.2.3";
const LOCATION: Rejection =
    "a path, URL or repository cannot be installed; write the package's name in the registry";
const MARKER: Rejection =
    "environment markers are not accepted; leave out the semicolon and what follows it";
const NAME: Rejection = "a name has ASCII letters and digits, with dots, dashes or underscores \
     between them; give each package its own entry, as in name or name==1.2.3";
const EXTRAS: Rejection = "extras are names in one pair of brackets, as in name[one,two]";
const VERSION: Rejection = "the version is not a PEP 440 specifier; write name==1.2.3, \
     name>=1.2,<2 or name~=1.2, or the name alone for the newest release";

/// A registry requirement.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Requirement<'a> {
    /// The project's name, as written.
    pub name: &'a str,
    /// The versions that will do. Empty means any.
    pub specifiers: Vec<VersionSpecifier>,
}

impl Requirement<'_> {
    /// The one version that will do, if there is only one.
    pub fn pin(&self) -> Option<String> {
        let is_exact = |specifier: &&VersionSpecifier| {
            matches!(specifier.operator(), Operator::Equal | Operator::ExactEqual)
        };
        self.specifiers.iter().find(is_exact).map(|specifier| specifier.version().to_string())
    }
}

/// Reads `spec`, or says why an installer would not look for it in the registry.
pub fn parse(spec: &str) -> Result<Requirement<'_>, Rejection> {
    if spec.contains(['/', '\\', ':']) {
        return Err(LOCATION);
    } else if spec.contains('@') {
        return Err(DIRECT_REFERENCE);
    } else if spec.contains(';') {
        return Err(MARKER);
    } else if looks_like_an_archive(spec) {
        return Err(ARCHIVE);
    }
    let (name, rest) = split_name(spec);
    if !is_name(name) || !(rest.is_empty() || rest.starts_with(|c| "[=<>!~^(".contains(c))) {
        return Err(NAME);
    }
    let versions = match rest.strip_prefix('[').map(|bracketed| bracketed.split_once(']')) {
        None => rest,
        Some(Some((extras, versions))) if extras.split(',').all(is_name) => versions,
        Some(_) => return Err(EXTRAS),
    };
    Ok(Requirement { name, specifiers: parse_specifiers(versions)? })
}

/// The spec for `range` of `name`, with `extras`.
pub(super) fn write(name: &str, extras: &[String], range: &str) -> String {
    match extras.is_empty() {
        true => format!("{name}{range}"),
        false => format!("{name}[{}]{range}", extras.join(",")),
    }
}

/// Splits `text` after the characters that a name may have.
pub fn split_name(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c| !is_name_char(c)).unwrap_or(text.len()))
}

/// Whether `name` is a valid name for a project or an extra.
pub fn is_name(name: &str) -> bool {
    pattern!(r"^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$").is_match(name)
}

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_')
}

/// Reads comma-separated PEP 440 specifiers.
pub fn parse_specifiers(versions: &str) -> Result<Vec<VersionSpecifier>, Rejection> {
    if versions.is_empty() {
        return Ok(Vec::new());
    }
    versions
        .split(',')
        .map(|clause| {
            // The library also takes a wildcard after a pre-release or a local part; pip does not.
            let is_release = |prefix: &str| {
                !prefix.contains(|c: char| c.is_alphabetic() || c == '+' || c == '-')
            };
            if !clause.is_ascii() || !clause.strip_suffix(".*").is_none_or(is_release) {
                return Err(VERSION);
            }
            VersionSpecifier::from_str(clause).map_err(|_| VERSION)
        })
        .collect()
}

/// Whether pip or uv would take `spec` for a local file. pip strips trailing extras first.
pub(super) fn looks_like_an_archive(spec: &str) -> bool {
    pattern!(r"(?i-u)\.(zip|whl|tgz|tbz|txz|tlz|tar(\.(gz|bz2|xz|lz|lzma|zst))?)(?u:\[[^\[]*\])?$")
        .is_match(spec)
}
