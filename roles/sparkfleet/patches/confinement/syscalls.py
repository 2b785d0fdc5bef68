"""The system calls that a confined program may make. All others, future ones too, fail with ENOSYS.

So it has no ptrace, io_uring, keyring, namespaces, System V IPC or openat2, and libc falls back where it can.
"""

import errno
import fcntl
import socket
import termios
from collections.abc import Iterable

from sparkfleet.patches.confinement.seccomp import ALLOW, NOTIFY, Argument, Filter, returns

# These concern only the process itself, its children, or descriptors that Landlock let it open.
HARMLESS = """
    read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek close close_range
    dup dup2 dup3 pipe pipe2 sendfile splice copy_file_range fadvise64 fallocate ftruncate fsync fdatasync
    fstat statfs fstatfs getdents getdents64 readlink readlinkat getcwd chdir fchdir umask
    brk mmap munmap mremap mprotect madvise msync membarrier memfd_create get_mempolicy mbind
    fork vfork wait4 waitid exit exit_group arch_prctl prctl rseq futex set_tid_address set_robust_list
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait sigaltstack
    restart_syscall pause alarm getitimer setitimer timer_create timer_settime timer_gettime timer_delete
    nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times
    poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd eventfd2
    getpid getppid gettid getpgrp getpgid getsid getuid geteuid getgid getegid getresuid getresgid getgroups
    getrlimit setrlimit getrusage getpriority getcpu getrandom sysinfo uname capget
    sched_yield sched_getaffinity sched_getparam sched_getscheduler sched_get_priority_min
    sched_get_priority_max getsockname getpeername getsockopt recvfrom recvmsg shutdown
""".split()  # noqa: SIM905

# Landlock does not guard extended attributes. Programs cope with a file system that has none.
ATTRIBUTES = """
    getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr
    setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr
""".split()  # noqa: SIM905

_INT = 0xFFFFFFFF
_NEW_NAMESPACES = 0x7E020000
_CLONE_PARENT = 0x8000
_SOCKET_TYPE = 0xF


def for_program(brokered: Iterable[str]) -> Filter:
    """The `brokered` calls wait for the supervisor's answer."""
    rules = Filter(returns(errno.ENOSYS))
    for name in HARMLESS:
        rules.add(ALLOW, name)
    for name in ATTRIBUTES:
        rules.add(returns(errno.ENOTSUP), name)
    for name in brokered:
        rules.add(NOTIFY, name)
    _add_processes(rules)
    _add_descriptors(rules)
    _add_sockets(rules)
    # The listener is handed over with these two, and `after_handover` then takes them away.
    rules.add(ALLOW, "sendmsg")
    rules.add(ALLOW, "seccomp")
    return rules


def after_handover() -> Filter:
    rules = Filter(ALLOW)
    rules.add(returns(errno.EACCES), "sendmsg")
    rules.add(returns(errno.ENOSYS), "seccomp")
    return rules


def _add_processes(rules: Filter) -> None:
    rules.add(ALLOW, "clone", Argument(0, 0, _NEW_NAMESPACES | _CLONE_PARENT))
    for name in ("prlimit64", "sched_setaffinity"):
        rules.add(ALLOW, name, Argument(0, 0, _INT))
    # Nothing leaves the process group, so that one signal ends all that the program started.
    for name in ("setsid", "setpgid"):
        rules.add(returns(0), name)
    # Spawning resets the ids to what they are, and a lock on a shared file could stall another program.
    for name in ("setuid", "setgid", "setresuid", "setresgid", "flock"):
        rules.add(returns(0), name)


def _add_descriptors(rules: Filter) -> None:
    """Others of these commands change a file's flags, lock it, or have signals sent to any process."""
    for request in (termios.TCGETS, termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO, termios.FIONREAD):
        rules.add(ALLOW, "ioctl", Argument(1, request, _INT))
    duplicate = (fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC)
    for command in (*duplicate, fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_SETFL):
        rules.add(ALLOW, "fcntl", Argument(1, command, _INT))
    for command in (fcntl.F_SETLK, fcntl.F_SETLKW):
        rules.add(returns(0), "fcntl", Argument(1, command, _INT))


def _add_sockets(rules: Filter) -> None:
    """A socket may be made, as libraries do on import, but it never gets an address to use."""
    for family in (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6):
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            rules.add(ALLOW, "socket", Argument(0, family, _INT), Argument(1, kind, _SOCKET_TYPE))
    rules.add(ALLOW, "socketpair", Argument(0, socket.AF_UNIX, _INT))
    rules.add(returns(0), "setsockopt")
    for name in ("bind", "listen"):
        rules.add(returns(errno.EACCES), name)
