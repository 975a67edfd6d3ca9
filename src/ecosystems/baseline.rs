//! The checks that hold in every ecosystem, and that no rule can loosen.

use super::{BadSpec, Rejection};

/// The most specs in one request.
pub const MAX_SPECS: usize = 256;
/// The most characters in one spec.
pub const MAX_SPEC_CHARS: usize = 512;

/// For a request whose packages are not a list, or are an empty one.
pub const NOT_A_LIST: Rejection = "packages must be a non-empty list of strings, one spec in each";
/// For an entry that is not a string, or is an empty one.
pub const NOT_A_SPEC: Rejection = "a spec must be a non-empty string; write a package's name";

/// The baseline's rejection of the spec at `index`.
pub fn rejected(index: usize, why: Rejection) -> BadSpec {
    BadSpec { index, rule: None, why }
}

/// Checks how many specs a request has.
pub fn check_count(count: usize) -> Result<(), BadSpec> {
    match count {
        0 => Err(rejected(0, NOT_A_LIST)),
        1..=MAX_SPECS => Ok(()),
        _ => Err(rejected(MAX_SPECS, "a request takes at most 256 specs; split it into several")),
    }
}

/// Checks one spec.
pub fn check(spec: &str) -> Result<(), Rejection> {
    if spec.is_empty() {
        Err(NOT_A_SPEC)
    } else if spec.chars().nth(MAX_SPEC_CHARS).is_some() {
        Err("a spec has at most 512 characters; write only a name and a version")
    } else if spec.starts_with('-') {
        Err("a leading dash makes an installer option; write only a name and a version")
    } else if spec.chars().any(|c| c.is_whitespace() || c.is_control()) {
        Err("a spec has no whitespace or control characters; give each package its own entry, \
             with one version or range joined to its name, as in name>=1.2 (python) or \
             name@^1.2 (node)")
    } else if spec.contains("://") {
        Err("a URL cannot be installed; write the package's name in the registry")
    } else if spec.starts_with(['.', '/', '~']) {
        Err("a path cannot be installed; write the package's name in the registry")
    } else {
        Ok(())
    }
}
