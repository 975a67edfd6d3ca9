//! A sandbox's limits on memory and CPU, where this process may make control groups.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use indexmap::IndexSet;

use crate::providers::container::{Limits, MEBIBYTE};

const ROOT: &str = "/sys/fs/cgroup";
/// Where the worker's own processes go, in a v2 group that is delegated to it.
const WORKER_LEAF: &str = "worker";
const MOVE_ATTEMPTS: usize = 10;
const EMPTYING_POLLS: usize = 300;
const EMPTYING_POLL: std::time::Duration = std::time::Duration::from_millis(10);
const CPU_PERIOD_MICROSECONDS: f64 = 100_000.0;
/// The least quota that the kernel takes.
const MIN_CPU_MICROSECONDS: f64 = 1000.0;

/// The groups below which sandboxes' are made. In cgroup v2 they are one.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub(super) struct Parents {
    memory: PathBuf,
    cpu: PathBuf,
    is_unified: bool,
}

fn is_writable(group: &Path) -> bool {
    [group, &group.join("cgroup.procs")]
        .iter()
        .all(|path| rustix::fs::access(*path, rustix::fs::Access::WRITE_OK).is_ok())
}

/// Whether `file` of a v2 group lists both controllers.
fn has_both(group: &Path, file: &str) -> bool {
    let listed = fs::read_to_string(group.join(file)).unwrap_or_default();
    ["memory", "cpu"]
        .iter()
        .all(|name| listed.split_whitespace().any(|one| one.trim_start_matches('+') == *name))
}

/// Whether a v2 group is the worker's to divide: a service's, or a container's, which sees its own as the root.
///
/// systemd marks a delegated group only from version 251. A terminal's scope is left alone unless it is marked.
fn is_delegated(group: &Path, root: &Path) -> bool {
    let is_marked = |name: &str| rustix::fs::getxattr(group, name, &mut [0_u8; 8][..]).is_ok();
    group == root
        || group.extension().is_some_and(|unit| unit == "service")
        || ["user.delegate", "trusted.delegate"].into_iter().any(is_marked)
}

impl Parents {
    /// `None` unless both limits can be set.
    pub fn find() -> Option<Self> {
        Self::below(Path::new(ROOT), &fs::read_to_string("/proc/self/cgroup").ok()?)
    }

    fn below(root: &Path, memberships: &str) -> Option<Self> {
        let own = |controller: &str| {
            memberships.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
                let has_it = controllers.split(',').any(|name| name == controller);
                has_it.then(|| root.join(controller).join(path))
            })
        };
        if let (Some(memory), Some(cpu)) = (own("memory"), own("cpu")) {
            let is_usable =
                is_writable(&memory) && is_writable(&cpu) && cpu.join("cpu.cfs_quota_us").exists();
            return is_usable.then_some(Self { memory, cpu, is_unified: false });
        }
        // In v2 a group that has processes can have no limited children. So it is the worker's own, once its processes
        // have moved to a leaf, or one above.
        let is_usable = |group: &&Path| {
            let is_offered = || has_both(group, "cgroup.controllers") && is_delegated(group, root);
            (has_both(group, "cgroup.subtree_control") || is_offered()) && is_writable(group)
        };
        let own = own("")?;
        let parent = own.ancestors().take_while(|group| group.starts_with(root)).find(is_usable)?;
        Some(Self { memory: parent.into(), cpu: parent.into(), is_unified: true })
    }

    /// Has a delegated group hand both controllers down, which it may only once it has no process of its own.
    fn enable_controllers(&self) -> io::Result<()> {
        let group = &self.memory;
        let leaf = self.memory.join(WORKER_LEAF);
        if !self.is_unified || has_both(group, "cgroup.subtree_control") {
            return Ok(());
        }
        fs::create_dir_all(&leaf)?;
        let mut enabled = Ok(());
        // A process can be born in the group while the others are moved.
        for _ in 0..MOVE_ATTEMPTS {
            for process in fs::read_to_string(group.join("cgroup.procs"))?.lines() {
                // One that has ended cannot be moved, and one that stays makes the next step fail.
                let _ = fs::write(leaf.join("cgroup.procs"), process);
            }
            enabled = fs::write(group.join("cgroup.subtree_control"), "+cpu +memory");
            if enabled.is_ok() {
                break;
            }
        }
        enabled
    }

    /// The groups of sandbox `id`.
    pub fn groups(&self, id: &str) -> IndexSet<PathBuf> {
        [self.memory.join(id), self.cpu.join(id)].into()
    }

    /// The group that has the sandbox's memory, and where its runner looks for that.
    pub fn memory_mount(&self, id: &str) -> (PathBuf, &'static str) {
        (self.memory.join(id), if self.is_unified { ROOT } else { "/sys/fs/cgroup/memory" })
    }

    /// Makes the groups of sandbox `id`. It blocks.
    pub fn make(&self, id: &str, limits: &Limits) -> io::Result<()> {
        self.enable_controllers()?;
        self.groups(id).iter().try_for_each(fs::create_dir)?;
        let memory = self.memory.join(id);
        let cpu = self.cpu.join(id);
        if let Some(bytes) = limits.memory_mb.map(|size| (size * MEBIBYTE).to_string()) {
            let (limit, swap, no_swap) = match self.is_unified {
                true => ("memory.max", "memory.swap.max", "0"),
                false => ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", bytes.as_str()),
            };
            fs::write(memory.join(limit), &bytes)?;
            // A kernel that does not count swap has no such file.
            if memory.join(swap).exists() {
                fs::write(memory.join(swap), no_swap)?;
            }
        }
        if let Some(cores) = limits.cpu {
            let quota = (cores * CPU_PERIOD_MICROSECONDS).max(MIN_CPU_MICROSECONDS) as u64;
            let file = if self.is_unified { "cpu.max" } else { "cpu.cfs_quota_us" };
            fs::write(cpu.join(file), quota.to_string())?;
        }
        Ok(())
    }

    /// Removes the groups of sandbox `id`. It fails while they have processes.
    pub fn remove(&self, id: &str) -> io::Result<()> {
        self.groups(id).iter().filter(|group| group.exists()).try_for_each(fs::remove_dir)
    }

    /// Removes the groups of sandbox `id`, whose processes are ending.
    pub async fn remove_when_empty(&self, id: &str) {
        for _ in 0..EMPTYING_POLLS {
            if self.remove(id).is_ok() {
                return;
            }
            tokio::time::sleep(EMPTYING_POLL).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Policy, Settings};

    /// Plain files stand in for cgroup v2, which needs a machine that was started with it.
    #[test]
    fn in_v2_a_sandbox_goes_below_the_nearest_group_that_hands_down_both_limits() {
        let root = tempfile::tempdir().unwrap();
        for (group, handed) in
            [("", "cpu memory"), ("a", "cpuset cpu memory pids"), ("a/b", "memory"), ("a/b/c", "")]
        {
            fs::create_dir_all(root.path().join(group)).unwrap();
            fs::write(root.path().join(group).join("cgroup.subtree_control"), handed).unwrap();
            fs::write(root.path().join(group).join("cgroup.procs"), "").unwrap();
        }
        let policy = Policy { cpu: Some(0.5), memory_mb: Some(2), ..Policy::default() };

        let parents = Parents::below(root.path(), "0::/a/b/c\n").unwrap();
        parents.make("id", &Limits::new(&Settings::default(), &policy)).unwrap();

        let read = |file| fs::read_to_string(root.path().join("a/id").join(file)).unwrap();
        assert_eq!([read("memory.max"), read("cpu.max")], ["2097152", "50000"]);
        assert!(Parents::below(&root.path().join("a/b"), "0::/c\n").is_none());
    }

    #[test]
    fn in_v2_a_delegated_service_moves_to_a_leaf_and_keeps_its_sandboxes() {
        let root = tempfile::tempdir().unwrap();
        let service = root.path().join("system.slice/app.service");
        fs::create_dir_all(&service).unwrap();
        for (group, handed) in [(service.parent().unwrap(), "cpu memory"), (&service, "")] {
            fs::write(group.join("cgroup.controllers"), "cpu memory pids").unwrap();
            fs::write(group.join("cgroup.subtree_control"), handed).unwrap();
            fs::write(group.join("cgroup.procs"), "41\n").unwrap();
        }
        let policy = Policy { memory_mb: Some(2), ..Policy::default() };

        let parents = Parents::below(root.path(), "0::/system.slice/app.service\n").unwrap();
        parents.make("id", &Limits::new(&Settings::default(), &policy)).unwrap();

        let read = |file| fs::read_to_string(service.join(file)).unwrap();
        assert_eq!(read("worker/cgroup.procs"), "41");
        assert_eq!(
            [read("cgroup.subtree_control"), read("id/memory.max")],
            ["+cpu +memory", "2097152"]
        );
        let from_leaf =
            Parents::below(root.path(), "0::/system.slice/app.service/worker\n").unwrap();
        assert_eq!(from_leaf.memory, service);
    }
}
