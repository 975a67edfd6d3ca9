//! Our helper programs in a container: shell scripts, or Python where the image has no shell.

use bytes::Bytes;

use super::{RENEWED_LEASE, SCRATCH, USED_STAMP, WORKSPACE};
use crate::config::Settings;
use crate::exec::killer::{self, KillScope, shell_script};
use crate::exec::{Marker, Program};
use crate::guest::GuestProgram;
use crate::policy::paths::WorkspacePath;
use crate::providers::{Lease, Tree};

/// Where a pod's workspace volume is mounted while the image's own workspace is copied into it.
pub const SEED_MOUNT: &str = "/ak-workspace";
/// The termination message of a copy that found nothing.
pub const SEED_WAS_EMPTY: &str = "empty";

/// Puts what installs have added on the paths. The image's own programs come first, unless an overlay
/// environment has taken the place of its Python.
const INSTALLED_PATHS: &str = r#"[ ! -d "$HOME/.ak-sandbox/venv/site" ] || export PATH="$HOME/.ak-sandbox/venv/bin:$PATH" PYTHONPATH="$HOME/.ak-sandbox/venv/site${PYTHONPATH:+:$PYTHONPATH}"; for _ak in "$HOME/.local/bin" "$PWD/node_modules/.bin"; do [ ! -d "$_ak" ] || PATH="$PATH:$_ak"; done; "#;

/// Gives git an identity, in the file that all its others override. `surroundings.py` has the same, with the reasons.
const GIT_IDENTITY: &str = r#"[ -e "$HOME/.config/git/config" ] || ! command -v git >/dev/null || { mkdir -p "$HOME/.config/git" && printf '[user]\nname = Agent\nemail = agent@sandbox.invalid\n[safe]\ndirectory = *\n[include]\npath = /etc/gitconfig\n' >"$HOME/.config/git/config"; } 2>/dev/null; "#;

/// Makes the first argument the folder of [`Tree::Tools`], if it is `~`.
const LOCATE_TREE: &str = r#"tools=; [ "$1" != "~" ] || { [ -w "$HOME" ] || HOME=/tmp; tools=yes; set -- "$HOME/.ak-sandbox" "$2"; }; mkdir -p "$1"; "#;

fn place_of(tree: Tree) -> &'static str {
    match tree {
        Tree::Workspace => WORKSPACE,
        Tree::Tools => "~",
    }
}

#[derive(Debug, Clone)]
pub enum Toolbox {
    Shell,
    /// With the argv prefix of an isolated interpreter.
    Python(Vec<String>),
}

impl Toolbox {
    pub fn for_settings(settings: &Settings) -> Self {
        if settings.shell.is_present() {
            Self::Shell
        } else {
            Self::Python(settings.isolated_python())
        }
    }

    fn tool(&self, name: &str, script: &str, arguments: &[&str]) -> Vec<String> {
        match self {
            Self::Shell => shell_script(script, arguments.iter().copied()),
            Self::Python(python) => {
                let call = [name].into_iter().chain(arguments.iter().copied()).map(String::from);
                python
                    .iter()
                    .cloned()
                    .chain([GuestProgram("toolbox").source()])
                    .chain(call)
                    .collect()
            }
        }
    }

    /// The container's first process. Unlike a bare `sleep`, it reaps orphans and obeys SIGTERM.
    /// On SIGUSR1 it kills every other process, which takes no memory and no new process.
    /// It exits once no call has come for twice the idle limit of `lease`, by when any worker would have removed it.
    pub fn keeper(&self, lease: &Lease) -> Vec<String> {
        let idle_timeout = lease.idle_timeout.to_string();
        let longest_call = lease.longest_call.to_string();
        self.tool(
            "keep",
            include_str!("keep.sh"),
            &[USED_STAMP, RENEWED_LEASE, &idle_timeout, &longest_call],
        )
    }

    /// The command line of the keeper's child in a new container, which shows that the keeper runs.
    pub fn first_sleep(lease: &Lease) -> String {
        format!(
            "sleep {}",
            lease.idle_limit().length().map_or(2_147_483_647, |limit| 2 * limit.as_secs() + 5)
        )
    }

    /// Puts the limits of `lease` in the place of those that the container was made with.
    pub fn renew(&self, lease: &Lease) -> Vec<String> {
        let limits = format!("{} {}", lease.idle_timeout, lease.longest_call);
        self.tool("renew", r#"[ -p "$1" ] || echo "$2" >"$1""#, &[RENEWED_LEASE, &limits])
    }

    pub fn no_op(&self) -> Vec<String> {
        self.tool("no_op", ":", &[])
    }

    /// Prints the age and the size of the stamp that calls leave, if there is one, and then any renewed limits.
    pub fn stamp(&self) -> Vec<String> {
        let script = r#"[ ! -e "$1" ] || echo $(($(date +%s) - $(stat -c %Y "$1") - 1)) "$(stat -c %s "$1")" "$([ ! -f "$2" ] || cat "$2")""#;
        self.tool("stamp", script, &[USED_STAMP, RENEWED_LEASE])
    }

    /// Prints the resolver's config, if there is one.
    pub fn resolver_config(&self) -> Vec<String> {
        let script = r#"[ ! -f "$1" ] || while read -r line; do echo "$line"; done <"$1""#;
        self.tool("show", script, &["/etc/resolv.conf"])
    }

    /// Makes the stamp as new as now.
    pub fn touch(&self) -> Vec<String> {
        self.tool("touch", r#"touch "$1""#, &[USED_STAMP])
    }

    /// Run as root, gives the workspace to the image's user, and opens `scratch` to all.
    /// Where root has no capabilities, it opens the workspace to all too.
    pub fn hand_over(&self, scratch: bool) -> Vec<String> {
        let script = r#"{ chown "$(stat -c %u:%g /proc/1)" "$1" && chmod u+rwx "$1" || chmod 1777 "$1"; } && { [ -z "$2" ] || chmod 1777 "$2"; }"#;
        self.tool("hand_over", script, &[WORKSPACE, if scratch { SCRATCH } else { "" }])
    }

    /// Copies what the image has in the workspace into the volume that will cover it.
    pub fn seed(&self) -> Vec<String> {
        let script = r#"if [ -n "$(ls -A "$1" 2>/dev/null)" ]; then cp -RP "$1/." "$2/"; else printf %s "$3" >/dev/termination-log; fi; :"#;
        self.tool("seed", script, &[WORKSPACE, SEED_MOUNT, SEED_WAS_EMPTY])
    }

    /// Prints `tree` as a tar archive. GNU tar exits with 1 if a file changed as it was read.
    ///
    /// Device files are left out, since a container with no capabilities cannot make them.
    pub fn pack(&self, tree: Tree, by_force: bool) -> Vec<String> {
        let script = r#"[ -z "$2" ] || chmod -R u+rX "$1"; cd "$1" || exit; find . -xdev \( -type b -o -type c \) -exec rm -f {} + 2>/dev/null; gnu=; ! tar --version 2>&1 | grep -q GNU || gnu=--sparse; tar $gnu -cf - . && exit; [ $? = 1 ] && [ -n "$gnu" ]"#;
        self.tool(
            "pack",
            &[LOCATE_TREE, script].concat(),
            &[place_of(tree), if by_force { "force" } else { "" }],
        )
    }

    /// Unpacks `size` bytes of its input in place of what `tree` has. The folder's own entry is skipped, since another user may own it.
    ///
    /// What [`Tree::Tools`] says of processes and of an install under way was true only of the other sandbox.
    pub fn unpack(&self, tree: Tree, size: u64) -> Vec<String> {
        let script = r#"rm -rf "$1"/* "$1"/.[!.]* "$1"/..?* 2>/dev/null; head -c "$2" | { tar -xpof - --strip-components=1 -C "$1"; code=$?; cat >/dev/null; [ -z "$tools" ] || rm -rf "$1"/has-* "$1"/undo-* "$1"/install-*; exit $code; }"#;
        self.tool("unpack", &[LOCATE_TREE, script].concat(), &[place_of(tree), &size.to_string()])
    }

    /// Kills every background process if they have left no room for another. It exits with a [`Starved`] code if it did.
    ///
    /// [`Starved`]: crate::runner::frame::Starved
    pub fn kill_background(&self) -> Vec<String> {
        self.tool("kill_background_if_exhausted", include_str!("starvation.sh"), &[""])
    }

    /// Fails if there is too little memory left to start a program.
    pub fn has_room(&self) -> Vec<String> {
        self.tool("kill_background_if_exhausted", include_str!("starvation.sh"), &["ask"])
    }

    /// `argv`, marked, in the workspace and with a writable home. This needs the shell.
    ///
    /// A command is the first to go when memory runs out, so that the container and its runner live.
    pub fn launch(argv: &[String], marker: &Marker, is_command: bool) -> Vec<String> {
        let expendable =
            if is_command { "echo 1000 2>/dev/null >/proc/self/oom_score_adj; " } else { "" };
        let git = if is_command { GIT_IDENTITY } else { "" };
        let prelude = format!(
            "{expendable}cd {WORKSPACE} 2>/dev/null || {{ mkdir -p {WORKSPACE} && chmod u+rwx {WORKSPACE} && cd {WORKSPACE}; }} || exit; unset OLDPWD; \
             [ -w \"$HOME\" ] || export HOME={SCRATCH}; [ -p {USED_STAMP} ] || echo 2>/dev/null >{USED_STAMP}; \
             {INSTALLED_PATHS}{git}"
        );
        killer::launch(&prelude, argv, marker)
    }

    /// `argv` in the wrapper that `feeding.rs` describes. The shell's own standard error is shut, or it would say "Killed".
    pub fn reporting_exit(&self, argv: Vec<String>) -> Vec<String> {
        let script = r#"exec 3>&2 2>/dev/null; (exec "$@" 2>&3 3>&-); code=$?; printf '\0%s\n' $code >&3; [ $code = 0 ] || cat >/dev/null; exit $code"#;
        [self.tool("reporting_exit", script, &[]), argv].concat()
    }

    /// Kills what carries `markers`. Without a shell nothing is marked, so it kills every call's.
    pub fn kill(&self, markers: &[Marker]) -> Vec<String> {
        match self {
            Self::Shell => killer::kill(markers, KillScope::Container),
            Self::Python(_) => self.tool("kill_all", "", &[]),
        }
    }

    /// `upload` names its partial file, which [`Self::discard`] removes if it is killed.
    pub fn write(&self, path: &WorkspacePath, content: Bytes, upload: &Marker) -> Program {
        let argv = self.transfer("write", path, content.len(), upload.as_str());
        Program { stdin: content, ..Program::new(argv) }
    }

    pub fn discard(&self, path: &WorkspacePath, upload: &Marker) -> Vec<String> {
        self.transfer("discard", path, 0, upload.as_str())
    }

    pub fn read(&self, path: &WorkspacePath, max_bytes: usize) -> Program {
        Program::new(self.transfer("read", path, max_bytes, ""))
    }

    fn transfer(
        &self,
        action: &str,
        path: &WorkspacePath,
        size: usize,
        upload: &str,
    ) -> Vec<String> {
        self.tool(
            "transfer",
            include_str!("transfer.sh"),
            &[action, WORKSPACE, path.as_str(), &size.to_string(), upload],
        )
    }
}
