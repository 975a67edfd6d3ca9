//! What a sandbox sees of the machine: its programs, a Python, and nothing of the application's.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use super::Config;
use crate::providers::container::{SCRATCH, WORKSPACE};

pub(super) const HOME: &str = "/home/sandbox";
/// Where the files of [`write_files`] are.
pub(super) const OWN: &str = "/opt/ak-sandbox";

/// Not all of `/usr`, since applications are kept in `/usr/src` and logins in `/usr/local/etc`.
const SYSTEM: &str = "/bin /sbin /lib /lib32 /lib64 /usr/bin /usr/sbin /usr/lib /usr/lib32 /usr/lib64 /usr/libexec /usr/share \
    /usr/include /usr/local/bin /usr/local/lib /usr/local/lib64 /usr/local/libexec /usr/local/share /usr/local/include \
    /etc/alternatives /etc/fonts /sys/devices/system/cpu \
    /etc/ssl/certs /etc/ssl/cert.pem /etc/pki/tls/certs/ca-bundle.crt /etc/pki/tls/cert.pem /etc/pki/ca-trust/extracted";
/// Small files, which are copied: bwrap reads the whole table of mounts again for each one that it adds.
const COPIED: [&str; 7] = [
    "/etc/ld.so.cache",
    "/etc/os-release",
    "/etc/mime.types",
    "/etc/services",
    "/etc/protocols",
    "/etc/maven/m2.conf",
    "/etc/maven/logging/simplelogger.properties",
];
const FOR_NETWORK: &str = "/etc/resolv.conf /etc/pki/tls/certs";
const IN_ETC: [&str; 3] = ["passwd", "group", "hosts"];

/// The sandbox's own file or folder, if any, that a mount at `path` would cover.
pub(super) fn covered_by(path: &Path) -> Option<PathBuf> {
    let folders = [WORKSPACE, HOME, OWN, SCRATCH, "/dev/shm", "/proc"].map(PathBuf::from);
    let files = IN_ETC.map(|name| Path::new("/etc").join(name));
    folders.into_iter().chain(files).find(|own| own.starts_with(path))
}

/// bwrap's arguments.
#[derive(Default)]
pub(super) struct Arguments(pub Vec<OsString>);

impl Arguments {
    pub fn words(&mut self, words: &str) {
        self.0.extend(words.split_whitespace().map(OsString::from));
    }

    pub fn option(&mut self, name: &str, first: impl AsRef<OsStr>, second: impl AsRef<OsStr>) {
        self.0.extend([name.as_ref(), first.as_ref(), second.as_ref()].map(OsString::from));
    }

    /// An option that takes one path.
    pub fn at(&mut self, name: &str, path: impl AsRef<OsStr>) {
        self.0.extend([name.as_ref(), path.as_ref()].map(OsString::from));
    }

    /// Makes the folders above `paths`. bwrap would make them for its own user alone.
    fn parents<'a>(&mut self, paths: impl IntoIterator<Item = &'a Path>) {
        let parents = paths.into_iter().filter_map(Path::parent);
        for parent in BTreeSet::from_iter(parents.filter(|parent| parent.parent().is_some())) {
            self.at("--dir", parent);
        }
    }

    pub fn read_only(&mut self, source: impl AsRef<OsStr>, target: impl AsRef<Path>) {
        self.parents([target.as_ref()]);
        self.option("--ro-bind", source, target.as_ref());
    }
}

/// The folders in which any Python under `prefix` has packages.
fn package_folders(prefix: &Path) -> impl Iterator<Item = PathBuf> {
    let libraries = ["lib", "lib64"].map(|lib| prefix.join(lib));
    let pythons =
        libraries.into_iter().flat_map(|lib| fs::read_dir(lib).into_iter().flatten().flatten());
    let pythons = pythons.filter(|entry| entry.file_name().to_string_lossy().starts_with("python"));
    pythons
        .flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.path().join(name)))
}

/// Debian's Java keeps files that it cannot start without in `/etc`.
fn java_folders() -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir("/etc").into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"java-"))
        .map(|entry| entry.path())
}

/// The targets and names of the links in `folder`, if it has only a few of those. It then needs no mount.
fn only_links(folder: &Path) -> Option<Vec<(PathBuf, OsString)>> {
    // A folder's size, unlike its listing, is quick to read.
    let metadata =
        folder.metadata().ok().filter(|folder| folder.len() <= 4096 && folder.nlink() <= 2);
    let mut entries = metadata.and_then(|_| fs::read_dir(folder).ok())?.flatten();
    let link = |entry: fs::DirEntry| Some((entry.path().read_link().ok()?, entry.file_name()));
    let links = entries.by_ref().take(4).map(link).collect::<Option<_>>()?;
    entries.next().is_none().then_some(links)
}

fn copy_of(path: &Path, folder: &Path) -> PathBuf {
    folder.join(path.file_name().unwrap_or_default())
}

/// A part of the machine that a sandbox sees at `path`.
struct Tree {
    path: PathBuf,
    real: PathBuf,
}

/// Adds the machine's programs, the interpreter and what the operator has listed, and gives them.
fn show(arguments: &mut Arguments, config: &Config, has_network: bool) -> Vec<Tree> {
    let system =
        SYSTEM.split_whitespace().chain(FOR_NETWORK.split_whitespace().filter(|_| has_network));
    let python = ["lib", "lib64", "include"].map(|folder| config.python.prefix.join(folder));
    let paths = system
        .chain(COPIED)
        .map(PathBuf::from)
        .chain(java_folders())
        .chain(python)
        .chain([config.python.executable.clone()]);
    let paths = paths.chain(config.read_only_paths.iter().cloned());
    let mut all = Vec::from_iter(
        paths.filter_map(|path| Some(Tree { real: path.canonicalize().ok()?, path })),
    );
    all.sort_by(|one, other| one.path.cmp(&other.path));
    all.dedup_by(|below, above| below.path.starts_with(&above.path));
    arguments.parents(all.iter().map(|tree| tree.path.as_path()));
    // What the operator has listed may change later.
    let is_listed = |path| config.read_only_paths.iter().any(|listed| listed.starts_with(path));
    for Tree { path, real } in &all {
        let is_bound = |tree: &Tree| tree.path == tree.real && real.starts_with(&tree.path);
        if COPIED.iter().any(|copied| path == Path::new(copied)) && !is_listed(path) {
            arguments.option("--symlink", copy_of(path, OWN.as_ref()), path);
        } else if path != real && all.iter().any(is_bound) {
            // As /bin is a link to /usr/bin on most systems.
            arguments.option("--symlink", real, path);
        } else if let Some(links) = only_links(real).filter(|_| !is_listed(path)) {
            arguments.at("--dir", path);
            for (target, name) in links {
                arguments.option("--symlink", target, path.join(name));
            }
        } else {
            arguments.option("--ro-bind", real, path);
        }
    }
    let bound = Vec::from_iter(
        all.iter().filter(|tree| tree.path == tree.real).map(|tree| tree.path.clone()),
    );
    all.retain(|tree| {
        tree.path == tree.real || !bound.iter().any(|path| tree.real.starts_with(path))
    });
    all
}

/// Empties every Python's packages and the application's folders, wherever they lie in `trees`.
fn hide(arguments: &mut Arguments, config: &Config, trees: &[Tree]) {
    let python = &config.python;
    let prefixes = [Path::new("/usr"), Path::new("/usr/local"), &python.prefix];
    let private =
        prefixes.into_iter().flat_map(package_folders).chain(config.private_paths.iter().cloned());
    let private = private.chain([config.workdir()]).filter_map(|path| path.canonicalize().ok());
    let mut hidden = Vec::new();
    for real in private.filter(|path| path.is_dir()) {
        let is_needed = python.executable.starts_with(&real) || python.library.starts_with(&real);
        for tree in trees.iter().filter(|tree| tree.real != real && !is_needed) {
            hidden.extend(real.strip_prefix(&tree.real).map(|below| tree.path.join(below)));
        }
    }
    hidden.sort();
    hidden.dedup_by(|below, above| below.starts_with(above));
    for folder in hidden {
        arguments.at("--tmpfs", &folder);
        if python.packages.as_ref() == Some(&folder) {
            for path in &python.pip {
                arguments.option("--ro-bind", path, copy_of(path, &folder));
            }
            arguments.option("--symlink", format!("{OWN}/pip.pth"), folder.join("pip.pth"));
        }
        // What the operator has listed is meant to be seen.
        let listed =
            config.read_only_paths.iter().filter(|path| path.starts_with(&folder) && path.exists());
        listed.for_each(|path| arguments.read_only(path, path));
        arguments.at("--remount-ro", &folder);
    }
}

/// Adds the sandbox's /tmp, which is `scratch` on the machine. The sandbox has no process. It blocks.
///
/// bwrap makes mount points with the worker's rights, and follows links as it does. So where the machine's own files
/// are shown below /tmp, their mount points are made in memory, and never among what the agent wrote.
pub(super) fn add_scratch(
    arguments: &mut Arguments,
    config: &Config,
    scratch: &Path,
) -> io::Result<()> {
    arguments.option("--bind", scratch, SCRATCH);
    let python = [config.python.prefix.join("lib"), config.python.executable.clone()];
    let shown = python.iter().chain(&config.read_only_paths).filter(|path| path.exists());
    let mut tops = BTreeMap::new();
    for below in shown.filter_map(|path| path.strip_prefix(SCRATCH).ok()) {
        let Some(top) = below.iter().next() else { continue };
        *tops.entry(top).or_insert(true) &= below != Path::new(top);
    }
    for (top, is_only_a_parent) in tops {
        if scratch.join(top).symlink_metadata().is_ok_and(|found| !found.is_dir()) {
            fs::remove_file(scratch.join(top))?;
        }
        if is_only_a_parent {
            arguments.words("--size 1048576");
            arguments.at("--tmpfs", Path::new(SCRATCH).join(top));
        }
    }
    Ok(())
}

/// Adds the machine's part of the root. It blocks.
pub(super) fn add_system(arguments: &mut Arguments, config: &Config, has_network: bool) {
    let trees = show(arguments, config, has_network);
    hide(arguments, config, &trees);
    arguments.words("--dir /etc");
    // As in a container, whatever the machine's zone is. Its name is read from the link.
    let zone = Path::new("/usr/share/zoneinfo/Etc/UTC");
    let is_shown = |path: &str| {
        trees.iter().any(|tree| Path::new(path).starts_with(&tree.path))
            || config
                .read_only_paths
                .iter()
                .any(|listed| Path::new(path).starts_with(listed) || listed.starts_with(path))
    };
    if zone.exists() && !is_shown("/etc/localtime") {
        arguments.option("--symlink", zone, "/etc/localtime");
    }
    if !is_shown("/var/tmp") {
        arguments.words(&format!("--dir /var --symlink {SCRATCH} /var/tmp"));
    }
    for name in IN_ETC {
        arguments.option("--symlink", format!("{OWN}/{name}"), format!("/etc/{name}"));
    }
}

/// Writes the few files that a sandbox gets in place of the machine's. It blocks.
pub(super) fn write_files(
    folder: &Path,
    config: &Config,
    (user, group): (u32, u32),
) -> io::Result<()> {
    let bin = folder.join("bin");
    let python = &config.python;
    fs::create_dir_all(&bin)?;
    for path in COPIED.map(Path::new) {
        // A sandbox does without one that is missing or closed to the worker.
        let _ = fs::copy(path, copy_of(path, folder));
    }
    let wheels = python.pip.iter().filter(|path| path.extension().is_some_and(|end| end == "whl"));
    let wheels = Vec::from_iter(wheels.filter_map(|wheel| wheel.file_name()?.to_str()));
    let pip = format!(
        "#!{OWN}/bin/python\nimport runpy\nrunpy.run_module('pip', run_name='__main__', alter_sys=True)\n"
    );
    // A .pyc file's header has twelve more bytes, which are not read when it is run.
    let (magic, code) = python.init.split_at_checked(4).unwrap_or_default();
    let init = ("init.pyc", [magic, &[0; 12], code].concat());
    let texts = [
        ("passwd", format!("sandbox:x:{user}:{group}::{HOME}:/bin/sh\n")),
        ("group", format!("sandbox:x:{group}:\n")),
        ("hosts", "127.0.0.1 localhost sandbox\n::1 localhost\n".into()),
        ("pip.pth", wheels.join("\n")),
        ("bin/pip", pip),
    ];
    for (name, content) in
        texts.map(|(name, text)| (name, text.into_bytes())).into_iter().chain([init])
    {
        fs::write(folder.join(name), content)?;
        // Whatever the application's umask is.
        fs::set_permissions(folder.join(name), fs::Permissions::from_mode(0o755))?;
    }
    for (name, target) in [
        ("python", &*python.executable),
        ("python3", &python.executable),
        ("pip3", Path::new("pip")),
    ] {
        symlink(target, bin.join(name))?;
    }
    // As `python3.12`.
    let named =
        python.executable.file_name().map(|name| bin.join(name)).filter(|link| !link.is_symlink());
    named.iter().try_for_each(|link| symlink(&python.executable, link))?;
    [folder, &bin]
        .iter()
        .try_for_each(|folder| fs::set_permissions(folder, fs::Permissions::from_mode(0o755)))
}
