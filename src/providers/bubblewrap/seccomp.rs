//! The system calls that a sandbox may not make: those that reach past its namespaces, or into little-used parts of the kernel.

use std::collections::BTreeMap;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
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
/// On x86-64, a call's number with this bit is the same call in the x32 ABI, or from 512 one of its own.
const X32: i64 = 0x4000_0000;

type Rules = BTreeMap<i64, Vec<SeccompRule>>;

/// The two filters, as bwrap reads them. A program of another architecture is killed.
pub(super) fn filters() -> Result<[Vec<u8>; 2], seccompiler::BackendError> {
    let argument = |index, operator, value| {
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, operator, value)
    };
    let new_user = libc::CLONE_NEWUSER as u64;
    let other_family =
        SOCKET_FAMILIES.iter().map(|family| argument(0, SeccompCmpOp::Ne, *family as u64));
    let mut denied = Rules::from_iter(DENIED.map(|call| (call, Vec::new())));
    denied.extend([
        (
            libc::SYS_clone,
            vec![SeccompRule::new(vec![argument(0, SeccompCmpOp::MaskedEq(new_user), new_user)?])?],
        ),
        (libc::SYS_socket, vec![SeccompRule::new(other_family.collect::<Result<_, _>>()?)?]),
    ]);
    // Its flags are out of a filter's sight. A C library that is told it is absent uses `clone`.
    let absent = Rules::from([(libc::SYS_clone3, Vec::new())]);
    if cfg!(target_arch = "x86_64") {
        let twins = Vec::from_iter(denied.keys().chain(absent.keys()).copied().chain(512..548));
        denied.extend(twins.into_iter().map(|call| (call | X32, Vec::new())));
    }
    Ok([compile(denied, libc::EPERM)?, compile(absent, libc::ENOSYS)?])
}

fn compile(rules: Rules, error: libc::c_int) -> Result<Vec<u8>, seccompiler::BackendError> {
    let (refuse, architecture) =
        (SeccompAction::Errno(error as u32), std::env::consts::ARCH.try_into()?);
    let program = BpfProgram::try_from(SeccompFilter::new(
        rules,
        SeccompAction::Allow,
        refuse,
        architecture,
    )?)?;
    let bytes = program.iter().flat_map(|step| {
        step.code.to_ne_bytes().into_iter().chain([step.jt, step.jf]).chain(step.k.to_ne_bytes())
    });
    Ok(bytes.collect())
}
