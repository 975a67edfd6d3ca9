//! A process that kills the calls in flight if the worker ends without doing so, as on SIGTERM or SIGKILL.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Command, Stdio};
use std::sync::{Arc, Mutex};

use crate::exec::Marker;
use crate::exec::killer::{self, KillScope};
use crate::sync::lock;

/// It keeps a list of the marks that it is told of. Its input ends when the worker does, and it then
/// runs its arguments, which are the killer, on that list. It is orphaned at once, so nobody need reap it.
const SCRIPT: &str = r#"trap '' TERM INT HUP; exec 3<&0; {
marks=' '
while read -r sign mark <&3; do
  if [ "$sign" = + ]; then marks="$marks$mark "; else case $marks in *" $mark "*) marks="${marks%%" $mark "*} ${marks#*" $mark "}"; esac; fi
done
[ "$marks" = ' ' ] || exec "$@" $marks
} &"#;

#[derive(Default)]
pub(super) struct Watchdog(Mutex<Option<ChildStdin>>);

/// The call is watched until this is dropped.
pub(super) struct Watched(Arc<Watchdog>, Marker);

impl Watchdog {
    pub fn watch(self: &Arc<Self>, marker: &Marker) -> Watched {
        self.tell('+', marker);
        Watched(Arc::clone(self), marker.clone())
    }

    /// Best effort: a call runs even where no watchdog can.
    fn tell(&self, sign: char, marker: &Marker) {
        let mut input = lock(&self.0);
        let line = format!("{sign} {} {}\n", marker.as_str(), marker.lock_limit());
        let send = |input: &mut Option<ChildStdin>| {
            input.as_mut().is_some_and(|pipe| pipe.write_all(line.as_bytes()).is_ok())
        };
        if !send(&mut input) && sign == '+' {
            *input = start();
            send(&mut input);
        }
    }
}

fn start() -> Option<ChildStdin> {
    let argv = killer::shell_script(SCRIPT, killer::kill(&[], KillScope::Marked));
    let (shell, arguments) = argv.split_first()?;
    let mut command = Command::new(shell);
    command.args(arguments).env_clear().current_dir("/").process_group(0);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok()?;
    let input = child.stdin.take()?;
    // So that a watchdog that has been stopped cannot hold a call up.
    rustix::fs::fcntl_setfl(&input, rustix::fs::OFlags::NONBLOCK).ok()?;
    child.wait().ok().map(|_| input)
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.0.tell('-', &self.1);
    }
}
