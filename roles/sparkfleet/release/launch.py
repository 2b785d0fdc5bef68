"""From settings and staged parts to what nodes store: a launch, and the watchdog's policy."""

from sparkfleet.models import Model, assumed
from sparkfleet.release.plan import Cluster, Run
from sparkfleet.release.values import KnownModel, Network, StagedRelease
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.node.state import Launch, Policy
from sparkfleet_runtime.plugin.launch import ARGUMENTS

TRUST = "--trust-remote-code"


def model_of(run: Run, cluster: Cluster) -> Model:
    known = run.find(KnownModel, cluster)
    return known.describe() if known else assumed(cluster.stack.device)


def own_arguments(cluster: Cluster) -> list[str]:
    """The lab's own. They come last, and so win."""
    return [*cluster.stack.engine.args, *cluster.settings.engine_args]


def launch_of(run: Run, cluster: Cluster, artifact: str) -> Launch:
    """Without drafting and 8 bits, which `speedups` adds."""
    release, network = run.find(StagedRelease, cluster), run.find(Network, cluster)
    if not (release and network):
        raise InputError("This deploy needs fabric.links and sources.release among its earlier roles.")
    settings, model = cluster.settings, model_of(run, cluster)
    arguments = list(ARGUMENTS) if model.exl3 else []
    if not model.family.parsers_in(cluster.stack.engine.args):
        arguments += model.defaults
    if settings.trust_remote_code:
        arguments.append(TRUST)
    arguments += own_arguments(cluster)
    return Launch(
        release=release.id,
        artifact=artifact,
        device=cluster.stack.device,
        cuda_home=str(settings.cuda_home),
        addresses=[network.rendezvous[node.name] for node in cluster.nodes],
        ring=network.ring,
        rdma=cluster.stack.device == "cuda" and _checks(cluster, "rdma"),
        nccl=str(settings.nccl_library) if settings.nccl_library else None,
        served_name=settings.served_name or model.served_name,
        api_host=settings.api_host,
        api_port=settings.api_port,
        master_port=settings.master_port,
        watch_port=settings.watch_port,
        backend=settings.backend,
        args=arguments,
        env={**cluster.stack.engine.env, **settings.engine_env},
    )


def policy_of(run: Run, cluster: Cluster) -> Policy:
    network, settings = run.find(Network, cluster), cluster.settings
    peers = set(network.sources).union(*network.routes.values()) if network else set()
    return Policy(
        start_timeout=settings.start_timeout,
        hang_timeout=settings.hang_timeout,
        max_restarts=settings.max_restarts,
        peers=sorted(peers),
        firewall=_checks(cluster, "firewall"),
    )


def _checks(cluster: Cluster, name: str) -> bool:
    return all(name not in member.skip_checks for member in cluster.members.values())
