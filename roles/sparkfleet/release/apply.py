"""Runs roles from a pyinfra deploy."""

from collections import Counter
from collections.abc import Callable, Generator
from functools import cache

from gevent.lock import Semaphore
from pyinfra.api.command import FunctionCommand
from pyinfra.api.host import Host
from pyinfra.api.operation import operation
from pyinfra.api.state import State
from pyinfra.context import ctx_host, ctx_state

from sparkfleet.release import command_line, hooks, own_code
from sparkfleet.release.deploy import Deploy
from sparkfleet.release.hosts import Fleet
from sparkfleet.release.plan import Role

# Where `apply` is called: the deploy file's number, the roles' titles, and `read_only`.
# Titles, because a role that is defined in a deploy file is another object for each host.
_Call = tuple[int, tuple[str, ...], bool]

# Each is called once, before the run's first change by a role.
before_changes: list[Callable[[], None]] = []


def apply(*roles: Role, read_only: bool = False) -> None:
    """Plans the roles for the whole fleet, prints the plan, and adds one operation for each role.

    If earlier operations change the hosts, the roles are planned again once those have run.
    `read_only` takes no lock, prints no plan and changes nothing: it is for roles that report.

        apply(system.base, patches.series, sources.release)
    """
    command_line.take_over()
    roles = own_code.guarded_all(roles)
    host = ctx_host.get()
    calls = calls_of(ctx_state.get())
    calls.check_order(host)
    deploy = calls.find(host, roles, read_only)
    if deploy.error:
        hooks.print_refused_plan(ctx_state.get(), calls.deploys)
        command_line.refuse(deploy.error)
    for number, step in enumerate(deploy.steps):
        _step(deploy=deploy, number=number, name=step.title)
        calls.operations.add(host.op_hash_order[-1])


class Calls:
    """The calls of `apply` in one run. pyinfra runs a deploy once for each host, and all share one plan."""

    def __init__(self, state: State) -> None:
        self.deploys: list[Deploy] = []
        self.operations: set[str] = set()  # pyinfra's hashes of those that `apply` has added
        self.fleet = Fleet(state)
        self.has_begun = False  # whether roles may have changed a host
        self._state = state
        self._planning = Semaphore()
        self._by_call: dict[tuple[_Call, int], Deploy] = {}
        self._repeats: Counter[tuple[str, _Call]] = Counter()
        hooks.install(state, self.deploys, self.operations)

    def find(self, host: Host, roles: tuple[Role, ...], read_only: bool) -> Deploy:
        """The first host to make a call plans it for all."""
        titles = tuple(role.title for role in roles)
        call = (self._state.current_op_file_number, titles, read_only)
        self._repeats[host.name, call] += 1
        key = (call, self._repeats[host.name, call])
        with self._planning:
            if key not in self._by_call:
                deploy = Deploy(self._state, self.fleet.for_roles(roles), roles, read_only)
                deploy.prepare()
                self._by_call[key] = deploy
                self.deploys.append(deploy)
        return self._by_call[key]

    def begin(self) -> None:
        """Each host calls it, and waits for the first."""
        with self._planning:
            if not self.has_begun:
                for function in before_changes:
                    function()
                self.has_begun = True

    def check_order(self, host: Host) -> None:
        if hooks.is_serial() and not self.operations.issuperset(host.op_hash_order):
            command_line.refuse(
                "Nothing was changed. With --serial, the first host would reach apply, which changes all "
                "hosts together, before the others have run your operations. Leave --serial out, and give "
                "those operations _serial=True."
            )


calls_of = cache(Calls)


@operation()
def _step(deploy: Deploy, number: int) -> Generator[FunctionCommand, None, None]:
    def succeeded(state: State, host: Host) -> bool:
        return not deploy.error

    # Every host waits here, also one that the step leaves alone, so that none runs ahead or past a failure.
    if ctx_state.get().is_executing:
        if not deploy.read_only:
            calls_of(ctx_state.get()).begin()
        deploy.execute(number)
    if deploy.error or deploy.steps[number].touches(ctx_host.get().name):
        yield FunctionCommand(succeeded, (), {})
