//! The part of a match spec that an agent may write, conda's versions, and the names of packages' files.

use std::sync::Arc;

use rattler_conda_version::{ParseStrictness, Version, VersionSpec};

use crate::ecosystems::{Pattern, Rejection, Spec, VersionRange};
use crate::text::pattern;

const MAX_VERSION_BYTES: usize = 128;
const MAX_RANGE_BYTES: usize = 512;

pub(super) fn parse(spec: &str) -> Result<Spec<'_>, Rejection> {
    if spec.contains([':', '/', '\\']) {
        return Err("a channel, a URL or a path cannot be named; write only the package's name");
    } else if pattern!(r"(?i)\.(conda|tar\.bz2|ya?ml|txt|json|lock)$").is_match(spec) {
        return Err("a file cannot be installed; write the package's name in the channel");
    }
    let (name, versions) =
        spec.split_at(spec.find(['=', '<', '>', '!', '~']).unwrap_or(spec.len()));
    if !is_name(name) {
        return Err("a name has only letters, digits, dots, dashes and underscores; \
                    join a version to it as in name=1.2");
    } else if versions.is_empty() {
        return Ok(Spec { name, pin: None });
    }
    let is_plain = pattern!(
        r"(?x)^ (==?|!=|~=|[<>]=?) [A-Za-z0-9][A-Za-z0-9_.+!*]*
          ([,|] (==?|!=|~=|[<>]=?)? [A-Za-z0-9][A-Za-z0-9_.+!*]*)* $"
    );
    if !is_plain.is_match(versions) || range(versions).is_none() {
        return Err("a version is written as in name=1.2, name==1.2.3 or name>=1.2,<2, \
                    with no build string");
    }
    let pin = versions.strip_prefix("==").filter(|pin| version(pin).is_some());
    Ok(Spec { name, pin: pin.map(String::from) })
}

/// One that starts with two underscores stands for a fact of the machine.
pub(super) fn is_name(name: &str) -> bool {
    pattern!(r"^(_?[A-Za-z0-9])[A-Za-z0-9_.+-]{0,127}$").is_match(name)
}

pub(super) fn pattern(entry: &str) -> Option<Pattern> {
    let parts = pattern!(r"^\s*([A-Za-z0-9_.+*?-]+)\s*((?:[=<>!~].*)?)$").captures(entry)?;
    let (_, [name, versions]) = parts.extract();
    let versions = match versions {
        "" => None,
        written => Some(Arc::new(range(&written.replace(' ', ""))?) as _),
    };
    Some(Pattern { name: name.to_ascii_lowercase(), versions })
}

pub(super) fn version(text: &str) -> Option<Version> {
    (text.len() <= MAX_VERSION_BYTES).then(|| text.parse().ok())?
}

/// Brackets are left out, since the parser follows them to any depth.
pub(super) fn range(text: &str) -> Option<VersionSpec> {
    let is_plain =
        text.len() <= MAX_RANGE_BYTES && pattern!(r"^[A-Za-z0-9_.+!*<>=~,|]+$").is_match(text);
    is_plain.then(|| VersionSpec::from_str(text, ParseStrictness::Lenient).ok())?
}

impl VersionRange for VersionSpec {
    fn covers(&self, text: &str) -> bool {
        version(text).is_none_or(|version| self.matches(&version))
    }
}

/// What the name of a package's file says.
pub(super) struct Filename<'a> {
    pub name: &'a str,
    pub version: &'a str,
    pub build: &'a str,
}

impl<'a> Filename<'a> {
    pub fn parse(filename: &'a str) -> Option<Self> {
        let stem = filename.strip_suffix(".conda").or(filename.strip_suffix(".tar.bz2"))?;
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_.+!-".contains(&byte);
        let (rest, build) = stem.rsplit_once('-')?;
        let (name, version) = rest.rsplit_once('-')?;
        let is_whole = [name, version, build].iter().all(|part| !part.is_empty());
        (is_whole && stem.len() <= 255 && stem.bytes().all(is_plain)).then_some(Self {
            name,
            version,
            build,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spec_is_a_name_and_a_version() {
        let accepted = "git r-base=4.4 _openmp_mutex gcc_linux-64>=13,<15 jq==1.7.1 x264=1!164.3095 \
                        ffmpeg=7.* python=3.12|3.13 libgcc!=14.1.0 libsigc++";
        for spec in accepted.split_whitespace() {
            assert!(parse(spec).is_ok(), "{spec}");
        }
        let rejected = "other::git other/linux-64::git git[channel=other] git=2=h123_0 git=2.conda \
                        git-2-0.tar.bz2 environment.yml __glibc lib* git@2 git= git>=(2) git=2;id $(id)";
        for spec in rejected.split_whitespace() {
            assert!(parse(spec).is_err(), "{spec}");
        }
    }

    #[test]
    fn only_two_equals_signs_and_a_whole_version_pin() {
        let pin = |spec| parse(spec).unwrap().pin;

        assert_eq!(pin("jq==1.7.1").as_deref(), Some("1.7.1"));
        assert_eq!([pin("jq=1.7"), pin("jq==1.7.*"), pin("jq==1|2")], [None, None, None]);
    }

    #[test]
    fn a_denied_range_has_the_versions_that_conda_gives_it() {
        let covers = |entry, version| pattern(entry).unwrap().versions.unwrap().covers(version);

        assert!(covers("xz=5.6", "5.6.1") && !covers("xz=5.6", "5.60"));
        assert!(covers("xz == 5.6", "5.6.0") && !covers("xz==5.6", "5.6.1"));
        assert!(covers("openssl<1.1.1k", "1.1.1j") && covers("xz<5", "not a version"));
        assert!(pattern("xz=5.6=h1_0").is_none() && pattern("other::xz").is_none());
    }
}
