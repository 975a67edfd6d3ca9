//! The names by which models ask for common tools and libraries, or miss them, and conda-forge's packages that have them.

use indexmap::IndexSet;

use super::spec;
use crate::text::pattern;

const MAX_WANTED: usize = 16;

/// Each line has packages, a colon, and the other names that mean them: Debian's packages, programs, libraries and headers.
const NAMES: &str = include_str!("common_names.txt");

/// What programs and libraries print when something is missing, where that has no name of [`NAMES`].
const COMPLAINTS: [(&str, &str); 15] = [
    // The image's Python has loaded an older library than conda's own need.
    ("not found (required by /tmp/.ak-conda-", "python"),
    ("cannot load library 'libgobject-2.0", "pango"),
    ("no library called \"cairo", "cairo"),
    ("libpq library not found", "libpq"),
    ("cgo: C compiler", "c-compiler"),
    ("Python.h: No such file", "python"),
    ("failed to find libmagic", "libmagic"),
    ("Is poppler installed", "poppler"),
    ("TesseractNotFoundError", "tesseract"),
    ("make sure the Graphviz executables", "graphviz"),
    ("Unable to find zbar shared library", "zbar"),
    ("No pandoc was found", "pandoc"),
    ("pg_config executable not found", "postgresql"),
    ("Couldn't find ffmpeg or avconv", "ffmpeg"),
    ("Bad git executable", "git"),
];

/// The packages, with spaces between them, that have what is called `name`.
pub(super) fn package_for(name: &str) -> Option<&'static str> {
    let mut lines = NAMES.lines().filter_map(|line| line.split_once(':'));
    let means = |(packages, others): &(&str, &str)| {
        *packages == name || others.split_whitespace().any(|other| other == name)
    };
    lines.find(means).map(|(packages, _)| packages)
}

pub(super) fn wanted_by(command: &str, output: &str) -> Vec<String> {
    let mut wanted = IndexSet::new();
    let has_failed = pattern!(
        r"(?m)^(E: |ERROR: |Error: |sudo: )|(apt|apt-get|apk|yum|dnf|brew|conda|mamba|sudo): (command )?not found"
    );
    let installs = pattern!(
        r"\b(?:apt|apt-get|apk|yum|dnf|brew|conda|mamba|micromamba)(?: +-\S+)* +(?:install|add) ((?:\\\n|[^;&|<>#\n])*)"
    );
    for install in installs.captures_iter(command).filter(|_| has_failed.is_match(output)) {
        let (_, [arguments]) = install.extract();
        let arguments =
            pattern!(r"(^|\s)(-[cnpto]|--channel|--name) +\S+|\s\d$").replace_all(arguments, "");
        for argument in arguments.split_whitespace() {
            let name = argument.trim_matches(['\'', '"']).split('=').next().unwrap_or_default();
            let bare = name.strip_suffix("-dev").unwrap_or(name);
            let known = package_for(name).or(package_for(bare));
            // Debian's packages of Python modules are pip's to install.
            let packages =
                known.or((spec::is_name(bare) && !bare.starts_with("python3-")).then_some(bare));
            wanted
                .extend(packages.into_iter().flat_map(|names| names.split(' ')).map(String::from));
        }
    }
    let missing = pattern!(
        r#"(?mx) ([\w.+-]+):\ (?:command\ )?not\ found\s*$
        | No\ such\ file\ or\ directory:\ (?:PosixPath\()?'(?:[\w-]+-gnu-)?([\w.+-]+)'
        | command\ '(?:[\w-]+-gnu-)?([\w.+-]+)'\ failed:\ No\ such\ file
        | (lib[\w.+-]+?)\.so[.\d]*:\ cannot\ open\ shared\ object\ file
        | error:\ ([\w+-]+)[\w/.+-]*\.h(?:pp)?:\ No\ such\ file
        | linker\ `([\w+-]+)`\ not\ found
        | spawn(?:Sync)?\ ([\w.+-]+)\ ENOENT"#
    );
    let named =
        missing.captures_iter(output).filter_map(|found| package_for(found.extract::<1>().1[0]));
    let told = COMPLAINTS.iter().filter(|(sign, _)| output.contains(sign));
    let packages = named.chain(told.map(|(_, package)| *package));
    wanted.extend(packages.flat_map(|names| names.split(' ')).map(String::from));
    wanted.into_iter().take(MAX_WANTED).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wanted(command: &str, output: &str) -> String {
        wanted_by(command, output).join(" ")
    }

    #[test]
    fn a_system_installer_that_failed_gives_the_channels_names() {
        let command = "sudo apt-get update && sudo apt-get -y install --no-install-recommends poppler-utils \\\n libfoo-dev 2>&1 | tail";

        assert_eq!(wanted(command, "bash: line 1: sudo: command not found\n"), "poppler libfoo");
        assert_eq!(wanted(command, "Setting up poppler-utils\n"), "");
        assert_eq!(wanted("conda install -c other jq=1.7", "sh: 1: conda: not found\n"), "jq");
    }

    #[test]
    fn only_a_missing_tool_that_is_known_is_named() {
        let cases = [
            ("/bin/sh: 1: dot: not found", "graphviz"),
            ("FileNotFoundError: [Errno 2] No such file or directory: 'ffprobe'", "ffmpeg"),
            (
                "ImportError: libGL.so.1: cannot open shared object file: No such file",
                "libgl libglib",
            ),
            (
                "error: command 'x86_64-linux-gnu-gcc' failed: No such file or directory",
                "c-compiler",
            ),
            ("ImportError: failed to find libmagic.  Check your installation", "libmagic"),
            ("a.c:1:10: fatal error: openssl/ssl.h: No such file or directory", "openssl"),
            ("a.c:1:10: fatal error: libpq-fe.h: No such file or directory", "libpq"),
            ("a.c:1:10: fatal error: its-own.h: No such file or directory", ""),
            ("bash: line 1: pytset: command not found", ""),
            ("FileNotFoundError: [Errno 2] No such file or directory: 'data.csv'", ""),
        ];
        for (output, packages) in cases {
            assert_eq!(wanted("", output), packages, "{output}");
        }
    }
}
