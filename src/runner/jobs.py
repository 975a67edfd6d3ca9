"""Remembers on disk that a sandbox has background processes, so that their end with the sandbox's own can be told."""

# ruff: noqa: F821 (frames.py and disk.py are sent ahead of this file)
import posix as os

JOBS_MARK = b"/.ak-sandbox/has-jobs-1"


def this_start():
    """What tells this start of the sandbox from any other: the machine's boot, and when its first process began."""
    began = read_process(1, "stat").rpartition(b")")[2].split()[19:20]
    return b" ".join([read_process("sys", "kernel/random/boot_id").strip(), *began])


def have_jobs_ended(home):
    """Whether an earlier start of the sandbox had background processes. It says so once."""
    try:
        descriptor = os.open(home + JOBS_MARK, os.O_RDONLY | os.O_NONBLOCK)
        try:
            start = os.read(descriptor, 256)
        finally:
            os.close(descriptor)
    except OSError:
        return False
    return start != this_start() and remove(home + JOBS_MARK)


def note_jobs(home):
    try:  # noqa: SIM105 (contextlib is slow to import)
        os.mkdir(home + JOBS_MARK.rpartition(b"/")[0])
    except OSError:
        pass
    write_file(home + JOBS_MARK, this_start())


def forget_finished_jobs(home):
    if os.access(home + JOBS_MARK, os.F_OK) and not has_jobs():
        remove(home + JOBS_MARK)


def has_jobs():
    return any(map(is_job, filter(str.isdigit, os.listdir("/proc"))))


def is_job(pid):
    """The first process's session, which no call can join, and our own programs are not jobs."""
    name, _, rest = read_process(pid, "stat").partition(b"(")[2].rpartition(b")")
    return pid != "1" and rest.split()[3:4] not in ([], [b"1"]) and name not in (b"ak-runner", b"ak-link")


def remove(path):
    """Return whether `path` was there."""
    try:
        os.unlink(path)
    except OSError:
        return False
    return True
