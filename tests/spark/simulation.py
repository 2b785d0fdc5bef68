"""Sandbox hosts dressed as Sparks. apt, netplan, networkd, NetworkManager and reboots are real."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from sparkfleet.sandbox import machine
from sparkfleet.sandbox.wiring import Interface
from tests.sandbox.snapshot import Snapshot
from tests.serving.fleet import VARIABLES, small_model, standin_stack
from tests.spark import repositories
from tests.spark.host.firmware import BLACKLIST, PORTS
from tests.spark.repositories import HOST

P0, P1 = ([name for name in PORTS if name.endswith(socket)] for socket in ("p0", "p1"))
CUDA_REPOSITORY = "/mirror/compute/cuda/repos/ubuntu2404/sbsa"
FIRMWARE = "/usr/local/lib/firmware.py"
HARDWARE = Path(__file__).with_name("hardware.py")
NCCL_NAMES = "NCCL_RUNTIME_CONNECT NCCL_IB_SUBNET_AWARE_ROUTING ncclCommSuspend ncclCommResume"
_UNITS = {
    "spark-boot": (
        "After=sandbox-setup.service\nBefore=sysinit.target systemd-sysctl.service",
        "Type=oneshot\nRemainAfterExit=yes",
        "boot",
    ),
    "spark-follow": ("After=spark-boot.service", "", "follow"),
}
_DGX_OS = {
    "/etc/dgx-release": 'DGX_NAME="DGX Spark"\nDGX_SWBUILD_VERSION="7.2.3"\n\nDGX_OTA_VERSION="7.5.0"\n',
    "/etc/apt/sources.list.d/cuda-compute-repo.sources": (
        f"Types: deb\nURIs: file:{CUDA_REPOSITORY}/\nSuites: /\nSigned-By: {CUDA_REPOSITORY}/nvidia.asc\n"
    ),
    "/etc/apt/preferences.d/dgx": "Package: nvidia-*\nPin: release o=NVIDIA\nPin-Priority: -1\n",
    # The sandbox addresses that one itself.
    "/etc/NetworkManager/conf.d/sandbox.conf": "[keyfile]\nunmanaged-devices=interface-name:eth0\n",
}


def switch(number, hosts):
    """Both sockets lead to the switch. A test pulls one."""
    return [Interface(name, "switch", None, mtu=1500) for name in PORTS]


def ring(number, hosts):
    """spark-3 has its two cables the other way round."""
    forward, back = (P1, P0) if number == 3 else (P0, P1)
    cables = {**dict.fromkeys(forward, number), **dict.fromkeys(back, number - 1 or hosts)}
    return [Interface(name, f"cable{cable}", None, mtu=1500) for name, cable in cables.items()]


class Sparks:
    def __init__(self, new_lab, folder, *, fabric, dgx_os, hosts=4):
        if not shutil.which("gpg"):
            pytest.skip("needs gpg, to sign the stand-in repository")
        self.folder, self.dgx_os = folder, dgx_os
        key = repositories.build(folder)
        packages = ["netplan.io", "iputils-ping", *["network-manager"] * dgx_os]
        self.lab = new_lab(hosts, fabric=fabric, packages=packages, prepare=self._dress)
        self.lab.variables |= VARIABLES | {
            "sparkfleet_stack": str(standin_stack(folder, self.lab.wheelhouse, device="cuda")),
            "sparkfleet_cuda_repository": f"file:{CUDA_REPOSITORY}/",
            "sparkfleet_cuda_key": key,
            "sparkfleet_fabric_subnet": "10.200.0.0/21",
        }
        if dgx_os:
            self.lab.variables["sparkfleet_model"] = small_model(folder)
            self._install_dgx_os()

    def stage(self, **seen):
        """The hosts as they are now, for `at`, with what was seen on the way there."""
        return SimpleNamespace(snapshot=Snapshot(self.lab), **seen)

    def at(self, stage):
        stage.snapshot.rewind()

    def deploy(self, *args, script=HARDWARE, ok=True, hosts=None, **settings):
        """Its output. Keywords are settings, without their prefix."""
        variables = {f"sparkfleet_{name}": value for name, value in settings.items()}
        done = self.lab.deploy(
            script, "-y", *args, hosts=hosts, variables=variables, check=False, timeout=400
        )
        assert (done.returncode == 0) == ok, done.stdout
        assert "\nTraceback" not in done.stdout, done.stdout
        return done.stdout

    def on(self, host, line, **options):
        return self.lab.on(host, line, **options).stdout.strip()

    def everywhere(self, line):
        return self.lab.each(lambda host: self.on(host.name, line))

    def write(self, host, path, text):
        self.on(host, f"cat > {path}", input=text)

    def addresses(self, host):
        rows = (line.split() for line in self.on(host, "ip -4 -oneline address").splitlines())
        return sorted((row[1], row[3]) for row in rows if row[1] in PORTS)

    def plug(self, host, socket, cable):
        """Moves the socket to another of the lab's cables."""
        for port in self.lab.host(host).ports(*socket).values():
            machine.sudo("ip", "-netns", self.lab.hub, "link", "set", port, "master", cable, "up")

    def set_switch_mtu(self, host, mtu):
        for port in self.lab.host(host).ports(*PORTS).values():
            machine.sudo("ip", "-netns", self.lab.hub, "link", "set", port, "mtu", str(mtu))

    def _dress(self, host):
        host.binds |= {"/mirror/ubuntu": self.folder / "ubuntu", CUDA_REPOSITORY: self.folder / "cuda"}
        host.add_file("/usr/lib/os-release", 'NAME="Ubuntu"\nID=ubuntu\nVERSION_ID="24.04"\n')
        host.add_file("/etc/apt/sources.list.d/ubuntu.list", "deb [trusted=yes] file:/mirror/ubuntu ./\n")
        host.add_file("/boot/vmlinuz-6.14.0-30-generic", "")
        host.add_file("/boot/grub/flags", "quiet\n")
        host.add_file("/usr/sbin/update-grub", (HOST / "update-grub").read_text(), 0o755)
        host.add_file("/usr/local/sbin/modprobe", (HOST / "modprobe").read_text(), 0o755)
        if not self.dgx_os:
            host.add_file(str(BLACKLIST), "blacklist sbsa_gwdt\n")
        host.add_file(FIRMWARE, (HOST / "firmware.py").read_text())
        for name, (order, kind, verb) in _UNITS.items():
            service = f"[Service]\n{kind}\nExecStart=python3 {FIRMWARE} {verb}\n"
            unit = f"[Unit]\nDefaultDependencies=no\n{order}\n{service}"
            host.add_file(f"/etc/systemd/system/{name}.service", unit)
            host.add_file(
                f"/etc/systemd/system/sysinit.target.d/{name}.conf", f"[Unit]\nWants={name}.service\n"
            )
        for path, text in _DGX_OS.items() if self.dgx_os else ():
            host.add_file(path, text)

    def _install_dgx_os(self):
        """Odd hosts get NetworkManager, as DGX OS has it, and the others keep networkd."""
        driver = f"{repositories.META} {repositories.MODULES} nvidia-driver-580-open"
        rest = "cuda-toolkit-13-0 rdma-core ibverbs-providers ibverbs-utils netplan.io iputils-ping"
        shutil.copy(self.folder / "cuda/3bf863cc.pub", self.folder / "cuda/nvidia.asc")
        self.everywhere(f"""
            set -e
            case $(hostname) in spark-[13]) manager=network-manager;; esac
            apt-get update
            apt-get install -y --no-install-recommends {driver} {rest} $manager
            python3 {FIRMWARE} boot
        """)
