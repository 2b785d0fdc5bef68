"""Plans the API's certificate. The nodes keep it beside the launches, so a rollback leaves it as it is."""

from collections.abc import Iterator
from functools import partial

from sparkfleet.cluster.certificate import RENEW, described
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.observed import Observed
from sparkfleet.release.plan import Change, Note, Problem
from sparkfleet.remote.node import Node
from sparkfleet.site import certificates
from sparkfleet.site.access import TLS_SETTINGS, wants_tls
from sparkfleet.site.certificates import CERTIFICATE, KEY, Certificate, Pair
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.node.serving import tls
from sparkfleet_runtime.node.state import Launch


def changes(cluster: Cluster, seen: Observed) -> Iterator[Change | Note | Problem]:
    if not wants_tls(cluster.settings) or cluster.unknown.intersection(TLS_SETTINGS):
        return
    try:
        pair = certificates.read_pair(cluster.settings)
    except InputError as error:
        yield Problem(None, None, str(error))
        return
    wanted = tls.Held(chain=pair.chain, digest=tls.digest(pair.chain, pair.key))
    serving = seen.active if seen.active and seen.active.get("tls") else None
    # One that has expired in service must not keep a key from being withdrawn.
    is_in_service = serving and any(survey["certificate"] == wanted for survey in seen.surveys.values())
    if (refusal := pair.certificate.refusal()) and not is_in_service:
        yield Problem(None, None, refusal)
        return
    if warning := pair.certificate.invalidity() or pair.certificate.near_end():
        yield Note(f"The TLS certificate of {cluster.name} {warning}. {RENEW}")

    for node, survey in seen.surveys.items():
        # An engine that is starting has its port long before it answers there, and reads the file then.
        listening = serving if node is seen.head and seen.phase == "serving" else None
        install = partial(_install, node, pair, listening)
        if survey["certificate"] != wanted:
            yield Change([node], _summary(described(survey["certificate"]), pair.certificate), install)
        elif listening and not pair.chain.startswith(node.call(tls.presented, listening) or ""):
            yield Change([node], "have the engine take up the TLS certificate that is installed", install)

    held = [survey["certificate"] for survey in seen.surveys.values()]
    if cluster.settings.metrics_key and any(old and old["chain"] != pair.chain for old in held):
        yield Note("Prometheus trusts the old certificate. Run `sparkfleet prometheus`, and have it reload")


def for_rollback(cluster: Cluster, seen: Observed, launch: Launch) -> Iterator[Change | Note | Problem]:
    """The way back stays open with the nodes' own certificate, if the lab no longer has a good one."""
    planned = list(changes(cluster, seen))
    mistakes = [item.message for item in planned if isinstance(item, Problem)]
    if planned and not mistakes:
        yield from planned
        return
    head = seen.placement(launch)[launch["addresses"][0]]
    held = described(seen.surveys[head]["certificate"]) if head else None
    if not held:
        remedy = " ".join(mistakes) or f"Set {CERTIFICATE} and {KEY}."
        yield Problem(None, None, f"The earlier launch speaks TLS, and rank 0 has no certificate. {remedy}")
    elif mistakes or not wants_tls(cluster.settings):
        keeping = f"The API speaks TLS with the nodes' own certificate ({held})."
        yield Note(" ".join([keeping, *mistakes]))


def on(node: Node) -> Certificate | None:
    return described(node.call(tls.held))


def _summary(old: Certificate | None, new: Certificate) -> str:
    if old in (None, new):
        return f"install the TLS certificate ({new})"
    return f"replace the TLS certificate ({old}) with the new one ({new}); that needs no restart"


def _install(node: Node, pair: Pair, listening: Launch | None) -> None:
    node.call(tls.install, pair.chain, pair.key)
    if listening:
        node.call(tls.await_renewal, listening)
