"""Flags that turn off what vLLM does by default, and what would hang between Sparks.

They suit any model and any stack. Each is left out if the lab sets it, or if the stack's vLLM lacks it.
"""

import json
from collections.abc import Sequence

from sparkfleet.cluster import engine_traits
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.site import engine_flags

NO_AUTOTUNE = "--no-enable-flashinfer-autotune"
_AUTOTUNE = "--enable-flashinfer-autotune"
_ATTENTION = "--attention-config"
_SHARD_Q = "sparse_mla_shard_q"


def arguments(cluster: Cluster, ring: bool, own: Sequence[str]) -> list[str]:
    """Returns what goes after `own`, the lab's flags."""
    if cluster.stack.device != "cuda" or len(cluster.members) == 1:
        return []
    words = []
    # Ranks tune in lockstep, and wait for ever for one that skips a round.
    if not _sets_autotune(own) and engine_traits.has(cluster, engine_traits.AUTOTUNE_FLAG):
        words.append(NO_AUTOTUNE)
    # ShardQ sends from every rank to every other, and a ring joins only neighbours.
    if ring and engine_traits.has(cluster, engine_traits.SHARD_Q):
        words += _without_shard_q(own)
    return words


def _sets_autotune(own: Sequence[str]) -> bool:
    """vLLM refuses the flag beside the same key of --kernel-config, even if they agree."""
    if any(flag.name in (_AUTOTUNE, NO_AUTOTUNE) for flag in engine_flags.parse(own)):
        return True
    return "enable_flashinfer_autotune" in (engine_flags.fields(own, "--kernel-config") or {})


def _without_shard_q(own: Sequence[str]) -> list[str]:
    """vLLM does not merge an option's forms, so the key joins the lab's own in the form that they have."""
    fields = engine_flags.fields(own, _ATTENTION)
    if fields is None or _SHARD_Q in fields:
        return []
    if dotted := engine_flags.dotted(own, _ATTENTION):
        spelling = dotted[-1].words[0].partition(".")[0]
        return [f"{spelling}.{_SHARD_Q}=false"]
    return [_ATTENTION, json.dumps(fields | {_SHARD_Q: False}, separators=(",", ":"))]
