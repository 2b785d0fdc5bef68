import os
import signal
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime

from pyinfra.context import ctx_state

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.logs import failure, following, output, recent, wording
from sparkfleet.logs.lines import merged
from sparkfleet.logs.reading import cause_of, from_all
from sparkfleet.logs.source import Source
from sparkfleet.release.plan import Item, Run, role
from sparkfleet.remote import login
from sparkfleet.remote.node import Node, Session
from sparkfleet.remote.parallel import each
from sparkfleet.site.host_settings import read_values
from sparkfleet.site.settings import Settings
from sparkfleet.site.settings.logs import LogSettings, moment
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.wording import grouped

_RECENT_LINES = 20
_LINES_SINCE = 10_000


@role("Logs", needs_all=False, needs_settings=False, needs_profile=False, owns_output=True)
def show(run: Run) -> Iterable[Item]:
    """Prints the logs of all ranks and watchdogs, as the settings `sparkfleet_logs_*` ask.

    apply(logs.show, read_only=True)
    """
    settings = _settings(run)
    since = moment(settings.logs_since, datetime.now()) if settings.logs_since else None
    out = output.Output([name for cluster in run.clusters for name in cluster.members])
    with _ending_quietly():
        sources = _sources(run)
        if settings.logs_failure:
            around = _RECENT_LINES if settings.logs_lines is None else settings.logs_lines
            _show_failures(sources, since, around, out)
        else:
            usual = _RECENT_LINES if since is None else _LINES_SINCE
            amount = recent.Amount(since, usual if settings.logs_lines is None else settings.logs_lines)
            _show_recent(sources, amount, out)
            if settings.logs_follow:
                following.follow(list(_followers(run, sources, amount)), out)
    run.exit_status = 0
    return ()


def _settings(run: Run) -> Settings:
    """Without the vault, wrong values give way to defaults. What was typed for this run must not."""
    settings = run.clusters[0].settings
    _, mistakes = read_values(ctx_state.get().inventory.get_override_data())
    mistakes += LogSettings.conflicts(settings)
    if mistakes:
        raise InputError("\n".join(mistakes))
    return settings


@contextmanager
def _ending_quietly() -> Iterator[None]:
    """Ctrl-C leaves nothing to finish. The agents end with their connections."""
    usual = signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    try:
        with suppress(output.ReaderLeft):
            yield
    finally:
        signal.signal(signal.SIGINT, usual)


def _sources(run: Run) -> list[Source]:
    for cluster in run.clusters:
        for reason in cluster.unreachable.values():
            output.warn(f"{cause_of(reason)}. Its lines are missing.")
    sources = [Source(cluster.name, node) for cluster in run.clusters for node in cluster.nodes]
    return list(from_all(sources, Source.compare_clocks))


def _show_recent(sources: Sequence[Source], amount: recent.Amount, out: output.Output) -> None:
    found = from_all(sources, lambda source: recent.read(source, amount)).values()
    lines = merged(lines for lines, _ in found)
    try:
        out.lines(lines)
    finally:
        # Last, where it is seen, and also if `head` has taken only the first lines.
        for _, warnings in found:
            for warning in warnings:
                output.warn(warning)
    if not lines and amount.lines:
        when = "yet" if amount.since is None else f"since {output.for_people(amount.since)}"
        output.note(f"No rank or watchdog has logged anything {when}.")


def _show_failures(sources: Sequence[Source], since: float | None, around: int, out: output.Output) -> None:
    clusters = grouped((source, source.cluster) for source in sources)
    findings = each(clusters, lambda name: failure.last_failure(name, clusters[name], since, around))
    # The latest on top.
    findings.sort(key=lambda finding: -finding.failure.incident.time if finding.failure else 0)
    if out.is_json:
        out.objects(map(wording.for_json, findings))
    else:
        out.text(["\n\n".join("\n".join(wording.describe(finding, out)) for finding in findings)])


def _followers(run: Run, sources: Sequence[Source], amount: recent.Amount) -> Iterator[following.Follower]:
    """One for each host within --limit, also for one that does not answer yet."""
    answering = {source.node: source for source in sources}
    for cluster in run.clusters:
        for node in cluster.nodes:
            if node in answering:
                yield following.Follower(answering[node], amount, trouble=None)
            else:
                yield following.Follower(Source(cluster.name, node), amount, trouble="no answer")
        for name, reason in cluster.unreachable.items():
            yield following.Follower(Source(cluster.name, _absent_node(cluster, name)), amount, reason)


def _absent_node(cluster: Cluster, name: str) -> Node:
    """It logs in anew at each attempt, since pyinfra has given the host up."""
    state = ctx_state.get()
    host = state.inventory.get_host(name)
    session = Session(lambda progress, _: login.open_channel(state, host, progress, anew=True))
    return Node(name, list(cluster.members).index(name), cluster.members[name], session)
