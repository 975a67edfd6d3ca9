//! Evaluates a PEP 508 marker for a sandbox.
//!
//! The marker crates keep every marker in one table behind a global lock, which a registry could fill.
//! Whatever cannot be decided here counts as true, so that a dependency is never overlooked.

use std::collections::BTreeSet;
use std::iter::Peekable;

use pep440_rs::{Version, VersionSpecifier};

use super::normalise;
use crate::ecosystems::registry::{ANY_PLATFORM, Platform};
use crate::text::pattern;

const MAX_MARKER_BYTES: usize = 16 * 1024;
const MAX_DEPTH: usize = 32;
/// Every provider that has the gateway runs Linux, so a sandbox is not believed about these.
const FIXED: [(&str, &str); 3] =
    [("sys_platform", "linux"), ("os_name", "posix"), ("platform_system", "Linux")];
const VERSIONS: [&str; 3] = ["python_version", "python_full_version", "implementation_version"];

/// When a requirement applies.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum When {
    Always,
    /// With any of these extras, so with none, never.
    With(BTreeSet<String>),
}

impl When {
    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Always, only) | (only, Self::Always) => only,
            (Self::With(left), Self::With(right)) => {
                // uv can have several extras at once, so two that differ may both hold.
                Self::With(if right.is_empty() { right } else { left })
            }
        }
    }

    fn or(self, other: Self) -> Self {
        match (self, other) {
            (Self::With(mut left), Self::With(right)) => {
                left.extend(right);
                Self::With(left)
            }
            _ => Self::Always,
        }
    }
}

pub(super) fn evaluate(marker: &str, platform: &Platform) -> When {
    parse(marker, platform).unwrap_or(When::Always)
}

/// Whether a project's own marker holds, or `None` if it is malformed.
pub(super) fn holds(marker: &str, platform: &Platform) -> Option<bool> {
    let is_known = pattern!(
        r#"(?x)^( ['"].+ | [()] | [<>]=? | [=!~]= | === | and | or | not | in | extras? | dependency_groups
        | python_(full_)?version | (os|implementation)[._]name | sys[._]platform | implementation_version
        | platform[._](release|system|version|machine|python_implementation) | python_implementation )$"#
    );
    let when =
        parse(marker, platform).filter(|_| tokens(marker).all(|token| is_known.is_match(token)))?;
    Some(when == When::Always)
}

fn tokens(marker: &str) -> impl Iterator<Item = &str> {
    pattern!(r#"'[^']*'|"[^"]*"|[<>=!~]+|[A-Za-z_.]+|\S"#)
        .find_iter(marker)
        .map(|token| token.as_str())
}

fn parse(marker: &str, platform: &Platform) -> Option<When> {
    let mut parser = Parser { tokens: tokens(marker).peekable(), platform };
    (marker.len() <= MAX_MARKER_BYTES)
        .then(|| parser.any(0))?
        .filter(|_| parser.tokens.next().is_none())
}

struct Parser<'a, I: Iterator<Item = &'a str>> {
    tokens: Peekable<I>,
    platform: &'a Platform,
}

impl<'a, I: Iterator<Item = &'a str>> Parser<'a, I> {
    fn any(&mut self, depth: usize) -> Option<When> {
        let mut when = self.all(depth)?;
        while self.tokens.next_if_eq(&"or").is_some() {
            when = when.or(self.all(depth)?);
        }
        Some(when)
    }

    fn all(&mut self, depth: usize) -> Option<When> {
        let mut when = self.one(depth)?;
        while self.tokens.next_if_eq(&"and").is_some() {
            when = when.and(self.one(depth)?);
        }
        Some(when)
    }

    fn one(&mut self, depth: usize) -> Option<When> {
        if self.tokens.next_if_eq(&"(").is_some() {
            let inner = (depth < MAX_DEPTH).then(|| self.any(depth + 1))??;
            return self.tokens.next_if_eq(&")").map(|_| inner);
        }
        let left = self.tokens.next()?;
        let operator = self.tokens.next()?;
        if operator == "not" {
            self.tokens.next_if_eq(&"in")?;
        }
        let right = self.tokens.next()?;
        Some(match (left, operator, right) {
            ("extra", "==", other) | (other, "==", "extra") => {
                match literal(other).map(normalise) {
                    Some(extra) if !extra.is_empty() => When::With([extra].into()),
                    _ => When::Always,
                }
            }
            _ if self.compare(left, operator, right) == Some(false) => When::With(BTreeSet::new()),
            _ => When::Always,
        })
    }

    fn compare(&self, left: &str, operator: &str, right: &str) -> Option<bool> {
        if self.platform.contains_key(ANY_PLATFORM) {
            return None;
        }
        let is_version = VERSIONS.contains(&left) || VERSIONS.contains(&right);
        let is_release = left == "platform_release";
        let left = self.value(left)?;
        let right = self.value(right)?;
        match operator {
            "in" => Some(right.contains(left)),
            "not" => Some(!right.contains(left)),
            _ if is_version => {
                let specifier: VersionSpecifier = format!("{operator}{right}").parse().ok()?;
                Some(specifier.contains(&left.parse::<Version>().ok()?))
            }
            "==" => Some(left == right),
            "!=" => Some(left != right),
            _ if is_release => compare_release(left, operator, right),
            _ => None,
        }
    }

    fn value<'b>(&'b self, token: &'b str) -> Option<&'b str> {
        literal(token).or_else(|| {
            let name = match token {
                "python_implementation" => "platform_python_implementation".into(),
                _ => token.replace('.', "_"),
            };
            let fixed =
                FIXED.iter().find(|(variable, _)| *variable == name).map(|(_, value)| *value);
            fixed.or_else(|| {
                self.platform.get(&name).map(String::as_str).filter(|_| name != "extra")
            })
        })
    }
}

/// pip compares a kernel's release as a version, and uv as text. `None` where they differ.
fn compare_release(release: &str, operator: &str, other: &str) -> Option<bool> {
    let number = pattern!(r"^\d+(\.\d+)*").find(release)?.as_str().parse::<Version>().ok()?;
    let as_version =
        format!("{operator}{other}").parse::<VersionSpecifier>().ok()?.contains(&number);
    let as_text = match operator {
        "<" => release < other,
        "<=" => release <= other,
        ">" => release > other,
        ">=" => release >= other,
        _ => return None,
    };
    (as_version == as_text).then_some(as_text)
}

/// Installers read escapes in a literal, so one that has any is not decided here.
fn literal(token: &str) -> Option<&str> {
    token.strip_prefix(['"', '\''])?.strip_suffix(['"', '\'']).filter(|text| !text.contains('\\'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_name_and_a_kernels_release_are_compared() {
        let facts =
            [("platform_python_implementation", "CPython"), ("platform_release", "6.1.0-13-amd64")];
        let platform = Platform::from_iter(facts.map(|(key, value)| (key.into(), value.into())));
        for (marker, expected) in [
            ("python_implementation == 'PyPy'", false),
            ("platform_release >= '999'", false),
            ("platform_release >= '5.4'", true),
            // To uv, this holds.
            ("platform_release >= '20'", true),
        ] {
            assert_eq!(holds(marker, &platform), Some(expected), "{marker}");
        }
    }
}
