"""What keeps root on a host from this machine's devices, clock and kernel settings, which they share."""

# All that a host keeps. CAP_SYS_BOOT ends only its own PID namespace, and CAP_NET_ADMIN rules its network.
_KEPT = (
    *("audit_write", "chown", "dac_override", "fowner", "fsetid", "ipc_lock", "ipc_owner", "kill", "lease"),
    *("net_admin", "net_bind_service", "net_broadcast", "net_raw", "setfcap", "setgid", "setpcap", "setuid"),
    *("sys_admin", "sys_boot", "sys_chroot", "sys_ptrace"),
)
# What nspawn would grant besides.
_DROPPED = (
    "audit_control",
    "dac_read_search",  # opens any file of a file system by its handle, past the edge of a bind mount
    "linux_immutable",  # leaves files that `down` cannot delete
    "mknod",  # makes a node for any disk or watchdog
    "sys_nice",  # takes the processors in real time
    "sys_resource",  # hides from the OOM killer
    "sys_tty_config",
)
# These mount or write parts of the kernel that have no namespace.
MASKED_UNITS = (
    "dev-hugepages.mount",
    "proc-sys-fs-binfmt_misc.automount",
    "proc-sys-fs-binfmt_misc.mount",
    "sys-fs-fuse-connections.mount",
    "sys-kernel-config.mount",
    "sys-kernel-debug.mount",
    "sys-kernel-tracing.mount",
    "systemd-binfmt.service",
    "systemd-pstore.service",
)
# nspawn makes /sys and /proc/sys read-only, and leaves these writable.
READ_ONLY = ("/proc/driver", "/proc/dynamic_debug", "/proc/latency_stats", "/proc/mtrr")


def nspawn_options() -> list[str]:
    kept = ",".join(f"CAP_{name.upper()}" for name in _KEPT)
    dropped = ",".join(f"CAP_{name.upper()}" for name in _DROPPED)
    return [f"--capability={kept}", f"--drop-capability={dropped}"]


def for_console() -> list[str]:
    """Goes before a command that enters a host from outside, and so lacks nspawn's filter on kexec."""
    return _keeping(set(_KEPT) - {"sys_boot"})


def for_image_build() -> list[str]:
    """Goes before mmdebstrap, which fills the image's /dev and uses this machine's network."""
    return _keeping(set(_KEPT) - {"sys_boot", "net_admin", "net_raw"} | {"mknod"})


def _keeping(capabilities: set[str]) -> list[str]:
    added = ",".join(f"+{name}" for name in sorted(capabilities))
    return ["setpriv", "--inh-caps=-all", f"--bounding-set=-all,{added}"]
