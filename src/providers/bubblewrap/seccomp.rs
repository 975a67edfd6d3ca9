//! The system calls that a sandbox may not make: those that reach past its namespaces, or into little-used parts of the kernel.

use std::collections::BTreeMap;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
};

const DENIED: [libc::c_long; 36] = [
    libc::SYS_acct,
    libc::SYS_add_key,
    libc::SYS_bpf,
    libc::SYS_chroot,
    libc::SYS_delete_module,
    libc::SYS_fanotify_init,
    libc::SYS_finit_module,
    libc::SYS_fsconfig,
    libc::SYS_fsmount,
    libc::SYS_fsopen,
    libc::SYS_fspick,
    libc::SYS_init_module,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
    libc::SYS_io_uring_setup,
    libc::SYS_kexec_load,
    libc::SYS_keyctl,
    libc::SYS_mount,
    libc::SYS_mount_setattr,
    libc::SYS_move_mount,
    libc::SYS_open_by_handle_at,
    libc::SYS_open_tree,
    libc::SYS_perf_event_open,
    libc::SYS_pidfd_getfd,
    libc::SYS_pivot_root,
    libc::SYS_process_vm_readv,
    libc::SYS_process_vm_writev,
    libc::SYS_ptrace,
    libc::SYS_quotactl,
    libc::SYS_reboot,
    libc::SYS_request_key,
    libc::SYS_setns,
    libc::SYS_syslog,
    libc::SYS_umount2,
    libc::SYS_unshare,
    libc::SYS_userfaultfd,
];
/// Others, such as a virtual machine's sockets, are not held in by a network namespace.
const SOCKET_FAMILIES: [libc::c_int; 4] =
    [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];
/// From here up, the numbers on x86-64 are the same calls in the x32 ABI. Other processors have none.
const X32: u32 = 0x4000_0000;

/// The filter, as bwrap reads it. A program of another architecture is killed.
pub(super) fn filter() -> Result<Vec<u8>, seccompiler::BackendError> {
    let argument = |index, operator, value| {
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, operator, value)
    };
    let new_user = libc::CLONE_NEWUSER as u64;
    let other_family =
        SOCKET_FAMILIES.iter().map(|family| argument(0, SeccompCmpOp::Ne, *family as u64));
    let mut denied = BTreeMap::from_iter(DENIED.map(|call| (call, Vec::new())));
    denied.extend([
        (
            libc::SYS_clone,
            vec![SeccompRule::new(vec![argument(0, SeccompCmpOp::MaskedEq(new_user), new_user)?])?],
        ),
        (libc::SYS_socket, vec![SeccompRule::new(other_family.collect::<Result<_, _>>()?)?]),
    ]);
    let refuse = SeccompAction::Errno(libc::EPERM as u32);
    let architecture = std::env::consts::ARCH.try_into()?;
    let rules = SeccompFilter::new(denied, SeccompAction::Allow, refuse, architecture)?;
    let program = absent_calls().into_iter().chain(BpfProgram::try_from(rules)?);
    let bytes = program.flat_map(|step| {
        step.code.to_ne_bytes().into_iter().chain([step.jt, step.jf]).chain(step.k.to_ne_bytes())
    });
    Ok(bytes.collect())
}

/// Says that there is no x32 ABI, no `clone3` and no `fallocate`. seccompiler has no ranges, and one error for each filter.
fn absent_calls() -> [sock_filter; 6] {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    [
        // The call's number is the first word.
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0, 0),
        step(BPF_JMP | BPF_JGE, X32, 1, 0),
        // Its flags are out of a filter's sight. A C library that is told it is absent uses `clone`.
        step(BPF_JMP | BPF_JEQ, libc::SYS_clone3 as u32, 0, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0, 0),
        // It takes a whole disk faster than the reserve can be watched. A C library then writes the blocks instead.
        step(BPF_JMP | BPF_JEQ, libc::SYS_fallocate as u32, 0, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EOPNOTSUPP as u32, 0, 0),
    ]
}
