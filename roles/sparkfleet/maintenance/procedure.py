"""Carrying out one cluster's update, from the download to the proof."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cuda.role import REBOOT_SECONDS, raise_unless_skipped
from sparkfleet.cuda.wants import Wants
from sparkfleet.maintenance import judging, readiness, wording
from sparkfleet.maintenance.host import Host
from sparkfleet.release.plan import Problem, Run
from sparkfleet.release.steps import names
from sparkfleet.remote.bundle import bundle
from sparkfleet.remote.parallel import each
from sparkfleet.serving import restarting
from sparkfleet.serving.stopping import FOR_MAINTENANCE
from sparkfleet.serving.switch import Switch
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.cuda import setup
from sparkfleet_runtime.node.maintenance import firmware, packages, unit
from sparkfleet_runtime.node.state import Deployment

# After a boot, SSH may answer before the GPU and the fabric's links do.
_SETTLE_SECONDS = 90
_SETTLE_PAUSE = 2


class Procedure:
    """`launch` is the one to start at the end. Without one the cluster stays as it is."""

    def __init__(
        self, run: Run, cluster: Cluster, hosts: Sequence[Host], launch: Deployment | None, was_paused: bool
    ) -> None:
        self._run = run
        self._cluster = cluster
        self._hosts = hosts
        self._launch = launch
        self._working = [host for host in hosts if host.has_work]
        # An interrupted run may have changed the driver too.
        self.checks_release = bool(launch) and (was_paused or any(host.reboots for host in hosts))
        # What has failed, and need not keep the cluster from serving.
        self._setbacks: list[str] = []

    @property
    def first(self) -> Host:
        """It goes alone, so that an update that does not boot costs one host, and not rank 0."""
        rebooting = [host for host in self._working if host.reboots]
        return (rebooting or self._working)[-1]

    def download(self) -> None:
        def on(host: Host) -> None:
            host.node.call(packages.download, host.forecast)

        try:
            each([host for host in self._hosts if host.updates], on)
        except SparkfleetError as error:
            raise SparkfleetError(
                f"{error}\nNothing was stopped or installed in {self._cluster.name}."
            ) from None

    def stop(self) -> None:
        Switch(self._run, self._cluster).stop(FOR_MAINTENANCE)

    def update(self) -> None:
        others = [host for host in self._working if host is not self.first]
        with self._serving_again_after_failure(untouched=others):
            self._update([self.first])
        with self._serving_again_after_failure(untouched=[]):
            self._update(others)

    def finish(self) -> None:
        try:
            self._check_and_start()
        except SparkfleetError as error:
            raise SparkfleetError("\n".join([*self._setbacks, str(error), self._what_next()])) from None
        self._conclude()
        if self._setbacks:
            serves = [f"{self._cluster.name} serves again all the same."] if self._launch else []
            raise SparkfleetError("\n".join([*self._setbacks, *serves]))

    @contextmanager
    def _serving_again_after_failure(self, untouched: Sequence[Host]) -> Iterator[None]:
        try:
            yield
        except SparkfleetError as error:
            lines = [*self._setbacks, str(error)]
            if untouched:
                lines.append(f"Nothing was installed on {names(host.node for host in untouched)}.")
            raise SparkfleetError("\n".join([*lines, self._recover()])) from None

    def _recover(self) -> str:
        """Returns where the cluster stands."""
        if not self._launch:
            return self._what_next()
        try:
            self._check_and_start(has_failed=True)
        except SparkfleetError as error:
            self._run.say(f"    {self._cluster.name} cannot serve as it is: {error}")
            return self._what_next()
        return f"{self._cluster.name} serves again. The next deploys/maintain.py finishes the update."

    def _what_next(self) -> str:
        again = "Mend that, and run deploys/maintain.py again, which finishes the update"
        return f"{self._cluster.name} is stopped. {again} and starts it." if self._launch else f"{again}."

    def _update(self, hosts: Sequence[Host]) -> None:
        """No host reboots before all have installed, since SSH may jump through one to the others."""
        with_firmware = not self._setbacks
        flashed = each(hosts, lambda host: self._install(host, host.devices if with_firmware else []))
        if rebooting := [host for host in hosts if host.reboots]:
            self._reboot(rebooting)
        for host, is_flashed in zip(hosts, flashed, strict=True):
            if is_flashed and (host.reboots or not host.needs_reboot_for):
                self._require_firmware(host)

    def _install(self, host: Host, devices: list[firmware.Device]) -> bool:
        """Returns whether fwupd has taken new firmware."""
        if not host.installs:
            return False
        node = host.node
        node.say("Updating")
        order = unit.Order(packages=host.forecast, firmware=devices, hold=host.holds_driver)
        result = node.call(unit.update, order, bundle())
        if result["error"]:
            raise SparkfleetError(f"{node}: {result['error']}")
        if result["firmware_error"]:
            self._setbacks.append(f"{node}: {result['firmware_error']}")
            return False
        return bool(devices)

    def _reboot(self, hosts: Sequence[Host]) -> None:
        def observe(host: Host) -> Wants:
            return Wants.observe(host.node, self._cluster.stack)

        def reboot(host: Host) -> None:
            host.node.say("Rebooting")
            host.node.call(setup.reboot)

        def await_boot(host: Host) -> None:
            # Firmware is written during the boot.
            host.node.reconnect(REBOOT_SECONDS * (2 if host.devices else 1))

        def check(host: Host) -> None:
            self._settle(lambda: judging.after_reboot(host, observe(host)))

        # A host that does not come back needs a keyboard and a screen, so GRUB's menu is read once more.
        each(hosts, lambda host: raise_unless_skipped(self._run, judging.next_boot(observe(host))))
        each(hosts, reboot)
        each(hosts, await_boot)
        self._settle(self._connect_again)
        each(hosts, check)

    def _connect_again(self) -> Iterator[Problem]:
        """The reboot of a jump host has ended the connections that led through it."""
        try:
            each(self._cluster.nodes, lambda node: node.open())
        except SparkfleetError as error:
            yield Problem(None, None, str(error))

    def _require_firmware(self, host: Host) -> None:
        offered = host.node.call(firmware.survey, False)["devices"]
        for device in host.devices:
            if device in offered:
                found = f"{device['name']} still has the firmware {device['old']}"
                self._setbacks.append(f"{host.node}: {found}. See `fwupdmgr get-history` there.")

    def _check_and_start(self, has_failed: bool = False) -> None:
        cluster, launch = self._cluster, self._launch
        observed = each(cluster.nodes, lambda node: Wants.observe(node, cluster.stack))
        # A host whose reboot is left to its owner cannot be judged before it.
        pending = [host.needs_reboot_for and not host.reboots for host in self._hosts]
        if not any(pending):
            raise_unless_skipped(self._run, judging.as_they_run(observed))
        if not launch:
            return
        self._settle(lambda: readiness.fabric_faults(cluster, launch))
        if self.checks_release:
            try:
                readiness.check_release(cluster, launch)
            except SparkfleetError as error:
                self._setbacks.append(str(error))
        changes = ["an update that failed"] if has_failed else wording.for_history(self._working)
        restarting.start_recorded(self._run, cluster, "maintenance", changes)

    def _settle(self, find: Callable[[], Iterable[Problem]]) -> None:
        deadline = self._run.now() + _SETTLE_SECONDS
        while True:
            problems = [problem for problem in find() if not self._run.skips(problem)]
            if not problems or self._run.now() > deadline:
                break
            self._run.sleep(_SETTLE_PAUSE)
        raise_unless_skipped(self._run, problems)

    def _conclude(self) -> None:
        if not self._launch:
            self._run.conclude(f"{self._cluster.name} is updated. It did not serve, and was not started.")
        pending = []
        for host in self._working:
            if not host.reboots and (host.needs_reboot_for or host.node.call(packages.asks_for_reboot)):
                pending.append(host.node)
        if pending:
            self._run.conclude(wording.reboot_wanted(pending))
