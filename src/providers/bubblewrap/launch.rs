//! Starts a sandbox's processes: bwrap's command line, and the record of what it was started under.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::LazyLock;

use tokio::process::{Child, Command};

use super::cgroup::Parents;
use super::directory::{Directory, Started};
use super::mounts::{self, Arguments, HOME, OWN};
use super::{Config, diagnosis, seccomp};
use crate::config::Settings;
use crate::error::{ErrorCode, Result};
use crate::exec::killer::SHELL;
use crate::providers::container::{Limits, MEBIBYTE, WORKSPACE};

/// Who a sandbox's user seems to be, in a user namespace.
const INNER_ID: u32 = 1000;
const MAX_LINGER_SECONDS: i64 = 24 * 3600;
/// The shell opens the descriptors and joins the control groups. To do that here would take a fork of the application.
/// When the machine's memory runs out, the kernel then ends a sandbox, and so frees its shared memory, before the worker.
const SCRIPT: &str = r#"bwrap=$1 python=$2 user=$3 group=$4 pids=$5 network=$6 linger=$7 jobs=$8; shift 8
echo 500 2>/dev/null >/proc/self/oom_score_adj
for group_folder; do echo $$ >"$group_folder/cgroup.procs" || exit; done
exec "$bwrap" --args 3 -- "$python" -I -S /opt/ak-sandbox/init.pyc "$user" "$group" "$pids" "$network" "$linger" "$jobs" \
  3<run/arguments 4<run/seccomp 5>run/info"#;

static FILTER: LazyLock<Result<Vec<u8>, String>> =
    LazyLock::new(|| seccomp::filter().map_err(|error| error.to_string()));

/// What is to be started.
pub(super) struct Launch<'a> {
    pub config: &'a Config,
    pub settings: &'a Settings,
    pub limits: &'a Limits,
    pub directory: &'a Directory,
}

fn find_bwrap() -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    let mut programs = std::env::split_paths(&path)
        .filter(|folder| folder.is_absolute())
        .map(|folder| folder.join("bwrap"));
    programs.find(|program| program.is_file()).ok_or_else(diagnosis::not_installed)
}

impl Launch<'_> {
    /// Starts bwrap, and gives a connection that its first process will answer. It blocks.
    pub fn spawn(&self) -> Result<(Child, UnixStream)> {
        let bwrap = find_bwrap()?;
        let filter = FILTER.as_ref().map_err(|cause| {
            ErrorCode::NotStarted
                .error(format!("bubblewrap has no seccomp filter for this processor ({cause})"))
                .with_hint("use another provider")
        })?;
        self.try_spawn(bwrap, filter)
            .map_err(|error| self.directory.failure("start the sandbox", &error))
    }

    fn try_spawn(&self, bwrap: PathBuf, filter: &[u8]) -> io::Result<(Child, UnixStream)> {
        let Self { config, limits, directory, .. } = self;
        let run = directory.clear_run()?;
        directory.make_scratch()?;
        let is_root = rustix::process::geteuid().is_root();
        let owner = fs::metadata(directory.workspace())?;
        let ids = if is_root { (owner.uid(), owner.gid()) } else { (INNER_ID, INNER_ID) };
        let groups =
            (limits.memory_mb.is_some() || limits.cpu.is_some()).then(Parents::find).flatten();
        let pids = limits.pids.unwrap_or(Settings::DEFAULT_PIDS);
        directory.record(&Started {
            has_network: limits.has_network,
            cpu: limits.cpu.filter(|_| groups.is_some()),
            memory_mb: limits.memory_mb.filter(|_| groups.is_some()),
            pids,
            paths: config.read_only_paths.clone(),
            groups: groups.clone(),
        })?;
        groups.iter().try_for_each(|parents| parents.make(directory.id(), limits))?;
        mounts::write_files(&run.join("files"), config, ids)?;
        let words = self.arguments(is_root, groups.as_ref())?.0;
        fs::write(
            run.join("arguments"),
            Vec::from_iter(words.iter().flat_map(|word| [word.as_bytes(), b"\0"])).concat(),
        )?;
        fs::write(run.join("seccomp"), filter)?;
        // Connected first, since the first process exits as soon as nobody is.
        let run = directory.open_run()?;
        let listener = UnixListener::bind(run.socket())?;
        let connection = UnixStream::connect(run.socket())?;
        // So that variables outlast a worker's restart.
        let idle_seconds = if config.idle_timeout > 0 {
            config.idle_timeout.min(MAX_LINGER_SECONDS)
        } else {
            MAX_LINGER_SECONDS
        };
        let linger = if self.settings.stateful { idle_seconds } else { 0 };
        let jobs = self.settings.job_timeout as i64;
        let numbers =
            [ids.0.into(), ids.1.into(), pids, i64::from(limits.has_network), linger, jobs];
        let mut command = Command::new(SHELL);
        command.args(["-c", SCRIPT, "ak-sandbox"]).arg(bwrap).arg(format!("{OWN}/bin/python"));
        command.args(numbers.map(|number| number.to_string()));
        command.args(groups.iter().flat_map(|parents| parents.groups(directory.id())));
        // bwrap's own variables can be read from inside until it starts its program.
        command.env_clear().current_dir(directory.path()).process_group(0);
        let child = command
            .stdin(OwnedFd::from(listener))
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()?;
        Ok((child, connection))
    }

    fn arguments(&self, is_root: bool, groups: Option<&Parents>) -> io::Result<Arguments> {
        let Self { config, settings, limits, directory } = self;
        let has_network = limits.has_network;
        let mut arguments = Arguments::default();
        arguments.words(
            "--unshare-ipc --unshare-pid --unshare-uts --unshare-cgroup-try --hostname sandbox",
        );
        arguments.words("--as-pid-1 --new-session --clearenv --chdir / --cap-drop ALL");
        arguments.words("--add-seccomp-fd 4 --info-fd 5");
        arguments.words(if has_network { "" } else { "--unshare-net" });
        arguments.words(&match is_root {
            // In a user namespace it would still be root to the kernel's files, so the first process changes user.
            true => "--cap-add CAP_SETUID --cap-add CAP_SETGID --cap-add CAP_SETPCAP".into(),
            false => format!("--unshare-user --disable-userns --uid {INNER_ID} --gid {INNER_ID}"),
        });
        arguments.words("--proc /proc --dev /dev --dir /home");
        arguments.words(&format!(
            "--perms 1777 --size {} --tmpfs /dev/shm",
            limits.sizes.shm * MEBIBYTE
        ));
        mounts::add_scratch(&mut arguments, config, &directory.scratch())?;
        mounts::add_system(&mut arguments, config, has_network);
        arguments.option("--bind", directory.workspace(), WORKSPACE);
        arguments.option("--bind", directory.home(), HOME);
        arguments.read_only(directory.run().join("files"), OWN);
        if let Some((group, place)) = groups.map(|parents| parents.memory_mount(directory.id())) {
            arguments.read_only(group, place);
        }
        arguments.words("--remount-ro /dev --remount-ro /");
        let path = format!("{OWN}/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin");
        let own = [
            ("PATH", path.as_str()),
            ("HOME", HOME),
            ("LANG", "C.UTF-8"),
            ("PIP_BREAK_SYSTEM_PACKAGES", "1"),
        ];
        for (name, value) in own
            .into_iter()
            .chain(settings.env.iter().map(|(name, value)| (name.as_str(), value.as_str())))
        {
            // The operator's folders come after ours, so that `python` stays the sandbox's.
            match settings.env.get(name).filter(|_| name == "PATH") {
                Some(more) => arguments.option("--setenv", name, format!("{OWN}/bin:{more}")),
                None => arguments.option("--setenv", name, value),
            }
        }
        Ok(arguments)
    }
}
