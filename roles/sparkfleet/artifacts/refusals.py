"""Why a cluster cannot serve a model whose files are sound."""

from collections.abc import Iterator
from typing import Any

from sparkfleet.artifacts import remote_code
from sparkfleet.artifacts.origin import Origin
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.launch import TRUST, own_arguments
from sparkfleet.models import Model, glm, sizes
from sparkfleet.release.plan import Problem
from sparkfleet.site import engine_flags
from sparkfleet_runtime.artifact.config import CONFIG
from sparkfleet_runtime.artifact.integrity import MARKED
from sparkfleet_runtime.wording import amount

# How transformers ends the names of classifiers and encoders. The check `engine` catches any others.
_NOT_GENERATING = (
    "Classification",
    "ForMaskedLM",
    "ForQuestionAnswering",
    "EmbeddingModel",
    "RewardModel",
    "BertModel",
    "RobertaModel",
)


def of_model(cluster: Cluster, origin: Origin, model: Model) -> Iterator[Problem]:
    for reason in _model_reasons(cluster, origin, model):
        yield Problem(None, None, f"{origin.name} cannot be served: {reason}")
    # preflight.capacity counts more, but comes after the hashing, which takes long for so large a model.
    for node in cluster.nodes:
        if model.rank_bytes > (memory := node.facts["memory_total"]):
            needs = f"a rank needs {amount(model.rank_bytes)} for its weights alone"
            remedy = "Choose a smaller model, or one in fewer bits."
            found = f"{origin.name} cannot fit: {needs}, and the host has {amount(memory)}."
            yield Problem(node, "memory", f"{found} {remedy}")


def of_drafter(cluster: Cluster, origin: Origin) -> list[str]:
    reasons = list(uneven_heads(origin.summary["config"], len(cluster.members)))
    if origin.summary["exl3"]:
        reasons.append("it is an EXL3 artifact. To draft with its MTP layer, set sparkfleet_drafter to mtp.")
    # vLLM has its own classes for drafters, under other names, and uses the model's tokenizer.
    summary = origin.summary.copy()
    summary["config"] = {**summary["config"], "architectures": None}
    summary["own_tokenizer_class"] = None
    if not _trusts(cluster) and (part := remote_code.needed_for(summary, cluster)):
        reasons.append(_untrusted(part))
    return reasons


def uneven_heads(config: dict[str, Any], ranks: int) -> Iterator[str]:
    remedy = f"Choose a model with a multiple of {ranks}."
    heads = sizes.size(config, sizes.HEADS)
    shared = sizes.size(config, sizes.KEY_VALUE_HEADS)
    linear = [sizes.size(config, (name,)) or ranks for name in sizes.LINEAR_HEADS]
    if heads and heads % ranks:
        yield f"its {heads} attention heads do not divide among {ranks} ranks. {remedy}"
    # With fewer of these than ranks, several ranks hold the same one.
    elif shared and shared % ranks and ranks % shared:
        yield f"its {shared} key-value heads do not divide among {ranks} ranks. {remedy}"
    elif uneven := [count for count in linear if count % ranks]:
        yield f"its {uneven[0]} linear attention heads do not divide among {ranks} ranks. {remedy}"


def _model_reasons(cluster: Cluster, origin: Origin, model: Model) -> Iterator[str]:
    if not model.exl3:
        yield from _plain_reasons(cluster, origin)
    yield from (warning for warning in origin.warnings if warning.endswith(MARKED))
    yield from uneven_heads(model.config, len(cluster.members))
    if model.family is not glm.FAMILY and (flags := glm.FAMILY.parsers_in(cluster.stack.engine.args)):
        yield (
            f"{cluster.stack.path} has flags that are for {glm.FAMILY.served_name}: {', '.join(flags)}. "
            f"That model now gets its own by default, so take these out of [engine]: {glm.flag_names()}. "
            "If this model needs one of them, put it in sparkfleet_engine_args."
        )


def _plain_reasons(cluster: Cluster, origin: Origin) -> Iterator[str]:
    config, given = origin.summary["config"], _given(cluster)
    model_type = config.get("model_type")
    if not (isinstance(model_type, str) and model_type):
        yield f"{CONFIG} names no model_type. Name a model in the format of transformers."
    for name, value in sizes.misspelt(config).items():
        yield f"{CONFIG} gives {name} as {value!r:.80}. Write it as an integer, without quotes or a point."
    architectures = config.get("architectures")
    if isinstance(architectures, list) and architectures and str(architectures[0]).endswith(_NOT_GENERATING):
        yield (
            f"{architectures[0]!r:.80} generates no text, and a deploy is proved and watched by its "
            "completions. Choose a causal language model."
        )
    if not origin.summary["tokenizer"] and "--tokenizer" not in given:
        yield "it has no tokenizer. Add the model's, or name one with --tokenizer in sparkfleet_engine_args."
    if not _trusts(cluster) and (part := remote_code.needed_for(origin.summary, cluster)):
        yield _untrusted(part)


def _untrusted(part: str) -> str:
    return (
        f"it needs remote code, since only its own Python files define {part}. They would run on every "
        "node. Read them, and to allow that set sparkfleet_trust_remote_code to true."
    )


def _trusts(cluster: Cluster) -> bool:
    return cluster.settings.trust_remote_code or engine_flags.is_on(own_arguments(cluster), TRUST)


def _given(cluster: Cluster) -> set[str]:
    return {flag.name for flag in engine_flags.parse(own_arguments(cluster))}
