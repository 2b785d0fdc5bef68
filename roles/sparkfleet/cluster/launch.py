"""From settings and staged parts to what nodes store: a launch, and the watchdog's policy."""

from collections.abc import Sequence
from dataclasses import replace

from sparkfleet.cluster import across_hosts
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.sizing import Sizing
from sparkfleet.cluster.values import KnownDrafter, KnownModel, Network, StagedRelease, Values
from sparkfleet.models import Model, assumed, memory
from sparkfleet.site import access, recipes
from sparkfleet.site.engine_flags import last_size
from sparkfleet.site.engine_rules import PIPELINE, TENSOR, is_stock
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.node.state import Launch, Policy, RankSettings
from sparkfleet_runtime.plugin.launch import ARGUMENTS

TRUST = "--trust-remote-code"


def model_of(run: Values, cluster: Cluster) -> Model:
    sizing = sizing_of(run, cluster)
    # The small model would fail for the same reason, and blame the release.
    if sizing.model.refused or not sizing.works:
        return replace(sizing.model, small=None)
    return sizing.model.on(sizing.parallelism)


def sizing_of(run: Values, cluster: Cluster) -> Sizing:
    known, drafter = run.find(KnownModel, cluster), run.find(KnownDrafter, cluster)
    model = known.describe() if known else assumed(cluster.stack.device)
    return sizing_for(model, drafter.weight_bytes if drafter else None, run, cluster)


def sizing_for(model: Model, drafter_bytes: int | None, run: Values, cluster: Cluster) -> Sizing:
    """For a model that no role has handed on yet."""
    network = run.find(Network, cluster)
    in_stack, in_inventory = own_commands(cluster)
    full_stack = [cluster.stack, *cluster.stack.bases][-1]
    memories = [] if model.assumed else [node.facts["memory_total"] for node in cluster.nodes]
    return Sizing(
        model=model,
        hosts=len(cluster.members),
        stages=_asked_stages(cluster, [*in_stack.args, *in_inventory.args]),
        ring=bool(network and network.ring),
        stock=is_stock(cluster.stack),
        stack_args=in_stack.args,
        full_stack_args=recipes.command(full_stack.engine.args).args,
        inventory_args=in_inventory.args,
        host_memory=min(memories, default=None),
        drafter=cluster.settings.drafter,
        drafter_bytes=drafter_bytes,
    )


def own_arguments(cluster: Cluster) -> list[str]:
    """Returns the flags that the lab gives vLLM. They come after ours, and so win."""
    return [word for command in own_commands(cluster) for word in command.args]


def own_commands(cluster: Cluster) -> list[recipes.Command]:
    return [recipes.command(cluster.stack.engine.args), recipes.command(cluster.settings.engine_args)]


def launch_of(run: Values, cluster: Cluster, artifact: str) -> Launch:
    """Builds the plain launch, to which `speedups` adds drafting and 8 bits."""
    release, network = run.find(StagedRelease, cluster), run.find(Network, cluster)
    if not (release and network):
        raise InputError("This deploy needs fabric.links and sources.release among its earlier roles.")
    settings, sizing = cluster.settings, sizing_of(run, cluster)
    model = sizing.model
    arguments = list(ARGUMENTS) if model.exl3 else []
    arguments += sizing.defaults()
    if settings.trust_remote_code:
        arguments.append(TRUST)
    arguments += own_arguments(cluster)
    arguments += across_hosts.arguments(cluster, network.ring, own_arguments(cluster))
    by_rank = _rank_settings(cluster)
    launch = Launch(
        release=release.id,
        artifact=artifact,
        device=cluster.stack.device,
        cuda_home=by_rank[0]["cuda_home"],
        addresses=[network.rendezvous[node.name] for node in cluster.nodes],
        ring=network.ring,
        rdma=all(own["rdma"] for own in by_rank),
        nccl=str(settings.nccl_library) if settings.nccl_library else None,
        served_name=settings.served_name or model.served_name,
        api_host=settings.api_host,
        api_port=settings.api_port,
        master_port=settings.master_port,
        watch_port=settings.watch_port,
        backend=settings.backend,
        args=arguments,
        env={**memory.VARIABLES[cluster.stack.device], **cluster.stack.engine.env, **settings.engine_env},
    )
    if any(own != by_rank[0] for own in by_rank):
        launch["by_rank"] = by_rank
    if sizing.parallelism.pipeline > 1:
        launch["pipeline"] = sizing.parallelism.pipeline
    if access.wants_tls(settings, cluster.unknown):
        launch["tls"] = True
    return launch


def policy_of(run: Values, cluster: Cluster) -> Policy:
    network, settings = run.find(Network, cluster), cluster.settings
    peers = set(network.sources).union(*network.routes.values()) if network else set()
    unwalled = [name for name, member in cluster.members.items() if "firewall" in member.skip_checks]
    policy = Policy(
        start_timeout=settings.start_timeout,
        hang_timeout=settings.hang_timeout,
        max_restarts=settings.max_restarts,
        peers=sorted(peers),
        firewall=len(unwalled) < len(cluster.members),
    )
    if network and unwalled and policy["firewall"]:
        policy["unwalled"] = [network.rendezvous[name] for name in unwalled if name in network.rendezvous]
    return policy


def _asked_stages(cluster: Cluster, own: Sequence[str]) -> int | None:
    """A recipe's flags stand in for the setting. With a tensor-parallel size alone, it means no pipeline."""
    if cluster.settings.pipeline_stages != "auto":
        return cluster.settings.pipeline_stages
    if stages := last_size(own, PIPELINE):
        return stages
    return 1 if last_size(own, TENSOR) == len(cluster.members) else None


def _rank_settings(cluster: Cluster) -> list[RankSettings]:
    on_gpus = cluster.stack.device == "cuda"
    return [
        RankSettings(cuda_home=str(member.cuda_home), rdma=on_gpus and "rdma" not in member.skip_checks)
        for member in cluster.members.values()
    ]
