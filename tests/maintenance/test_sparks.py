"""A pair of simulated Sparks through three rounds of updates. apt, dpkg, the units and the boots are real."""

import signal
from types import SimpleNamespace

import pytest

from tests.sandbox.lab import wait_until
from tests.serving.fleet import Fleet
from tests.spark import repositories
from tests.spark.repositories import DRIVER, HOST, KERNEL, KHO_KERNEL, META, MODULES
from tests.spark.simulation import NCCL_NAMES, Sparks, ring

PAIR = ONE, TWO = ("spark-1", "spark-2")
MAINTAIN = "deploys/maintain.py"
NEW_KERNEL, NEW_DRIVER = "6.17.0-1040-nvidia", "580.178.04"
UNIT = "/etc/systemd/system/sparkfleet-maintenance.service"
BOOT = "cat /proc/sys/kernel/random/boot_id"
DISK = "find /etc /boot /var/lib/dpkg /var/lib/apt /var/cache/apt -type f -printf '%p %T@\\n' | sort"
# An install waits here for as long as the test wants, and fails if it is told to.
GATE = """\
#!/bin/sh
touch /run/installing
while [ -e /run/gate ]; do sleep 0.1; done
[ ! -e /run/fail ]
"""


@pytest.fixture(scope="module")
def sparks(new_module_lab, tmp_path_factory):
    sparks = Sparks(new_module_lab, tmp_path_factory.mktemp("pair"), fabric=ring, dgx_os=True, hosts=2)
    sparks.lab.variables["sparkfleet_nccl_library"] = "/opt/libnccl.so.2"
    publish(sparks, tool="1", pinned="1")
    for host in PAIR:
        sparks.write(host, "/usr/bin/fwupdmgr", (HOST / "fwupdmgr").read_text())
    sparks.everywhere(f"""
        set -e
        echo {NCCL_NAMES} > /opt/libnccl.so.2
        chmod +x /usr/bin/fwupdmgr && mkdir /var/lib/fwupd
        apt-get update && apt-get install -y tool pinned && apt-mark hold pinned
        echo mine > /etc/tool.conf
    """)
    sparks.deploy(script="deploys/serve.py")
    # Debian may have published updates since the hosts' image was made.
    sparks.everywhere("rm /etc/apt/sources.list")
    return sparks


def publish(sparks, kernel=None, driver=DRIVER, **versions):
    ubuntu = sparks.folder / "ubuntu"
    for name, version in versions.items():
        files = {
            f"etc/{name}.conf": version,
            "DEBIAN/conffiles": f"/etc/{name}.conf\n",
            "DEBIAN/postinst": GATE,
        }
        repositories.package(ubuntu, name, version, files)
    if kernel:
        version = kernel.removesuffix("-nvidia") + ".1"
        image, module = f"linux-image-{kernel}", f"linux-modules-nvidia-580-open-{kernel}"
        fits = f"{image}, nvidia-kernel-common-580 (= {driver}-0ubuntu0.24.04.1)"
        boot = {f"boot/vmlinuz-{kernel}": "", "DEBIAN/postinst": "#!/bin/sh\nupdate-grub\n"}
        repositories.package(ubuntu, image, version, boot)
        repositories.package(ubuntu, module, version, {f"usr/lib/modules/{kernel}/nvidia.ko": driver}, fits)
        repositories.package(ubuntu, META, version, depends=image)
        repositories.package(ubuntu, MODULES, version, depends=f"{module}, nvidia-firmware-580-{driver}")
        repositories.package(ubuntu, f"nvidia-firmware-580-{driver}", version)
        repositories.driver(ubuntu, driver, "0ubuntu0.24.04.1")
    repositories.index(ubuntu)


def withdraw(sparks, version):
    for path in sparks.folder.glob(f"ubuntu/*_{version}*.deb"):
        path.unlink()


def look(sparks, said=""):
    fleet = Fleet(sparks.lab)
    return SimpleNamespace(
        said=said,
        pids=fleet.pids(PAIR),
        answers=bool(fleet.request()),
        boots=sparks.everywhere(BOOT),
        kernels=sparks.everywhere("cat /proc/sys/kernel/osrelease"),
        held=[set(names.split()) for names in sparks.everywhere("apt-mark showhold")],
        tools=sparks.everywhere("dpkg-query --show --showformat='${Version} ${db:Status-Status}' tool"),
        has_unit=sparks.everywhere(f"ls {UNIT} 2>/dev/null || true"),
    )


def maintain(sparks, *args, **options):
    return look(sparks, sparks.deploy(*args, script=MAINTAIN, **options))


@pytest.fixture(scope="module")
def idle(sparks):
    return SimpleNamespace(before=look(sparks), after=maintain(sparks, reboot=True))


@pytest.fixture(scope="module")
def bad_kernel(sparks, idle):
    """The first install of the other updates fails."""
    publish(sparks, KHO_KERNEL, tool="2", pinned="2")
    disk = sparks.everywhere(DISK)
    dry = sparks.deploy("--dry", script=MAINTAIN)
    is_untouched = sparks.everywhere(DISK) == disk
    sparks.on(TWO, "touch /run/fail")
    failed = maintain(sparks, ok=False)
    sparks.on(TWO, "rm /run/fail")
    return SimpleNamespace(dry=dry, is_untouched=is_untouched, failed=failed, after=maintain(sparks))


@pytest.fixture(scope="module")
def good_kernel(sparks, bad_kernel):
    """The first host loses its controller, and then its power, while dpkg runs."""
    withdraw(sparks, "7.0.0")
    publish(sparks, NEW_KERNEL, NEW_DRIVER, tool="3")
    sparks.everywhere("echo 2.0 > /var/lib/fwupd/offered")
    refused = maintain(sparks, ok=False)

    sparks.on(TWO, "rm /run/installing; touch /run/gate")
    deploy = sparks.lab.start_deploy(MAINTAIN, "-y", variables={"sparkfleet_reboot": True})
    wait_until(lambda: not sparks.lab.on(TWO, "test -e /run/installing", check=False).returncode, 200)
    sparks.lab.signal(deploy, signal.SIGKILL)
    deploy.communicate()
    wait_until(
        lambda: not sparks.lab.on(TWO, "flock -n /run/sparkfleet/deploy.lock true", check=False).returncode
    )
    orphan = sparks.on(TWO, "sync; cat /proc/[0-9]*/comm 2>/dev/null || true").split()
    sparks.lab.host(TWO).power_off()
    sparks.lab.start([sparks.lab.host(TWO)])
    wait_until(lambda: not sparks.on(TWO, f"ls {UNIT} 2>/dev/null || true"))
    cut = look(sparks)

    # On a Spark the new driver voids these verdicts. The simulated ones have no /sys/module to tell it by.
    sparks.everywhere("rm -f /opt/sparkfleet/releases/*/checks.json")
    after = maintain(sparks, reboot=True)
    return SimpleNamespace(refused=refused, orphan=orphan, cut=cut, after=after)


def test_with_nothing_on_offer_nothing_restarts(idle):
    assert "lab has no updates to take" in idle.after.said
    assert (idle.after.pids, idle.after.boots) == (idle.before.pids, idle.before.boots)


def test_a_dry_run_sees_fresh_lists_and_leaves_the_disk_alone(bad_kernel):
    assert "tool 1 -> 2" in bad_kernel.dry
    assert bad_kernel.is_untouched


def test_a_failed_install_stops_at_one_host_and_serving_comes_back(idle, bad_kernel):
    failed = bad_kernel.failed
    assert "error processing package tool" in failed.said
    assert "Nothing was installed on spark-1." in failed.said
    assert failed.tools == ["1 installed", "2 half-configured"]
    assert failed.held == idle.before.held
    assert failed.answers


def test_a_bad_kernel_stays_away_and_the_rest_is_updated(idle, bad_kernel):
    after = bad_kernel.after
    assert f"the kernel {KHO_KERNEL} is refused" in after.said
    assert "your holds keep back pinned" in after.said
    assert after.tools == ["2 installed"] * 2
    assert (after.held, after.boots, after.kernels) == (idle.before.held, idle.before.boots, [KERNEL] * 2)
    assert after.answers


def test_without_leave_to_reboot_nothing_changes(bad_kernel, good_kernel):
    refused = good_kernel.refused
    assert "Add --data sparkfleet_reboot=true" in refused.said
    assert (refused.pids, refused.tools) == (bad_kernel.after.pids, bad_kernel.after.tools)


def test_dpkg_outlives_the_controller_and_a_power_cut_loses_no_hold(idle, good_kernel):
    assert "dpkg" in good_kernel.orphan
    assert good_kernel.cut.held[1] >= idle.before.held[1]
    assert good_kernel.cut.tools == ["2 installed", "3 installed"]


def test_a_second_run_finishes_and_starts_what_served(sparks, idle, good_kernel):
    after = good_kernel.after
    assert f"kernel {KERNEL} -> {NEW_KERNEL}" in after.said
    assert f"driver {DRIVER} -> {NEW_DRIVER}" in after.said
    assert "firmware of Embedded Controller 1.0 -> 2.0" in after.said
    assert "[check: flags]" in after.said
    assert after.kernels == [NEW_KERNEL] * 2
    assert after.held == [idle.before.held[0] | {f"nvidia-firmware-580-{NEW_DRIVER}"}] * 2
    assert after.has_unit == ["", ""]
    assert after.answers
    kept = sparks.everywhere("cat /etc/tool.conf /etc/pinned.conf")
    assert kept == ["mine\n1"] * 2


def test_status_then_finds_no_drift_and_tells_of_the_maintenance(sparks, good_kernel):
    status = sparks.deploy(script="deploys/status.py")
    assert NEW_KERNEL in status.partition("maintenance")[2]
