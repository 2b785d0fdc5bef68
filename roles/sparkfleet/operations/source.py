"""Patch a source tree or an installed Python package."""

import os
from collections.abc import Generator, Mapping, Sequence

from pyinfra import logger
from pyinfra.api.command import PyinfraCommand
from pyinfra.api.hiddenvalue import HiddenValue
from pyinfra.api.host import Host
from pyinfra.api.operation import operation
from pyinfra.context import ctx_host

from sparkfleet.operations import arguments, planning, reporting
from sparkfleet.operations.errands import Unavailable
from sparkfleet.operations.forecast import follows_other_changes
from sparkfleet.operations.host_tree import NoTree
from sparkfleet.patches.kinds.options import TIME_LIMIT, Options
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.verdicts import Patch, Verdict
from sparkfleet_runtime.errors import InputError, SparkfleetError

Commands = Generator[PyinfraCommand, None, None]


@arguments.hiding_env
@operation()
def patch(
    src: str | os.PathLike[str],
    path: str | os.PathLike[str],
    present: bool = True,
    *,
    subdir: str = "",
    env: Mapping[str, str | HiddenValue] | None = None,
    args: Sequence[str] | None = None,
    timeout: float = TIME_LIMIT,
    reverse: bool = False,
    accept: Sequence[str] = (),
    replaces: Mapping[str, str] | None = None,
) -> Commands:
    """
    Apply a patch to a tree on the host, or take it out.

    + src: local diff, script or folder, or the name of a bundled patch
    + path: remote folder that holds the package, such as a checkout or ``site-packages``
    + present: whether the tree should have the patch
    + subdir: subfolder of ``path`` that the patch takes as its root
    + env: variables for a script, which inherits none
    + args: arguments for a script, in place of those that it would be given
    + timeout: seconds that a script may run
    + reverse: whether the diff is meant for ``patch -R``
    + accept: ids of the placements with fuzz to accept, as a conflict shows them
    + replaces: for a folder of whole files, the fingerprints of the files that it may replace

    The patch is planned on the controller, where a script runs confined, and ``--dry`` prints its
    diff. The host gets all of the change or none, and needs only ``python3`` 3.8 or later. The
    originals are kept in ``path/.sparkfleet-patches``, so ``present=False`` restores them byte for
    byte. A patch that does not fit is an error of that host.

    **Examples:**

    .. code:: python

        from sparkfleet.operations import source

        source.patch(
            name="Fix vLLM's loader",
            src="patches/fix-loader.diff",
            path="/opt/venv/lib/python3.12/site-packages",
            _sudo=True,
        )

        source.patch(
            name="Take the tuning out again",
            src="patches/tune.py",
            path="/opt/venv/lib/python3.12/site-packages",
            present=False,
            _sudo=True,
        )
    """
    host: Host = ctx_host.get()
    try:
        options = Options(
            subdir=arguments.path_text("subdir", subdir) if subdir else "",
            env=arguments.texts("env", env),
            args=None if args is None else arguments.words("args", args),
            time_limit=arguments.seconds(timeout),
            reverse=arguments.boolean("reverse", reverse),
            accept=tuple(id.strip().lower() for id in arguments.words("accept", accept)),
            replaces=arguments.texts("replaces", replaces),
        )
        loaded = arguments.load(src, host.state.cwd, options)
        root = arguments.path_text("path", path)
        is_wanted = arguments.boolean("present", present)
    except (SparkfleetError, OSError) as error:
        yield _failure(host, error)
        return
    yield from _converge(host, loaded, root, is_wanted)


def _converge(host: Host, patch: Patch, path: str, present: bool) -> Commands:
    try:
        plan = planning.plan(host, path, patch, present)
    except (SparkfleetError, OSError) as error:
        if isinstance(error, NoTree) and not present:
            host.noop(f"{path} does not exist")
        elif isinstance(error, InputError | Unavailable | OSError) and follows_other_changes(host):
            # They may yet make the tree, install the package or add the user.
            reporting.postpone(host, error)
            yield reporting.Fail(reporting.explain(error))
        else:
            yield _failure(host, error)
        return

    outcome = plan.outcome
    if outcome.verdict is Verdict.CONFLICT:
        reason = f"{patch.name} conflicts with {plan.root}: {outcome.reason}"
        yield _failure(host, Conflict(reason, outcome.detail))
    elif plan.is_due or plan.is_interrupted:
        reporting.show(host, plan, present)
        yield reporting.Write(plan)
    elif outcome.verdict is Verdict.NOT_APPLICABLE:
        # Its files may only have moved, and then the fault is still there.
        host.log(f"{patch.name} is not-applicable to {plan.root}: {outcome.reason}", logger.warning)
    else:
        host.noop(f"{patch.name} is {outcome.verdict}: {outcome.reason}")


def _failure(host: Host, error: Exception) -> PyinfraCommand:
    message = reporting.explain(error)
    if not host.state.is_executing:
        reporting.foretell_failure(host, message)
    return reporting.Fail(message)
