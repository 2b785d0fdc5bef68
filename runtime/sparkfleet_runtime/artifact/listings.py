"""What the bitmap and the sidecars say of one layer. Each must list every expert exactly once."""

import re
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

from sparkfleet_runtime.artifact.files import AGAIN, ArtifactError, is_count, read_object, show
from sparkfleet_runtime.artifact.index import INDEX
from sparkfleet_runtime.wording import some

BITMAP = "tier_bitmap.json"
TIERS = (2, 3, 4)
TIER_LISTS = {"tail_k2": 2, "tail_k3": 3, "keep_k4": 4}
_FAILED = re.compile("FAIL|ERROR|ABORT|RUNNING|PENDING|PROGRESS|PARTIAL|INCOMPLETE", re.IGNORECASE)

T = TypeVar("T")


def read_bitmap(root: Path) -> dict[str, Any]:
    return read_object(root, BITMAP)


def declared_failure(record: dict[str, Any], source: str) -> str | None:
    """Publishers have many words for success, so only one that means failure counts."""
    state = record.get("state")
    if isinstance(state, str) and _FAILED.search(state):
        return f"{source}: state is {show(state)}. Use an artifact whose conversion finished."
    return None


def state_problem(bitmap: dict[str, Any], subject: str) -> str | None:
    if bitmap.get("state") == "PASS":
        return None
    return (
        f"{BITMAP}: state is {show(bitmap.get('state'))}, not 'PASS', so {subject} cannot be trusted. "
        "Use an artifact whose conversion finished."
    )


def bitmap_tiers(bitmap: dict[str, Any], layer: int, count: int, problems: list[str]) -> dict[int, int]:
    """Expert -> K."""
    layers = bitmap.get("layers")
    entry = layers.get(str(layer), layers.get(f"{layer:02}")) if isinstance(layers, dict) else None
    if not isinstance(entry, dict) or not entry.keys() & {"expert_k", *TIER_LISTS}:
        raise ArtifactError(
            f"{BITMAP}: layer {layer} has neither expert_k nor {'/'.join(TIER_LISTS)}. {AGAIN}"
        )
    listed = [
        (expert, k)
        for key, k in TIER_LISTS.items()
        for expert in _list(entry.get(key, []), BITMAP, layer, key)
    ]
    if "expert_k" not in entry:
        return _once_each(listed, BITMAP, layer, count, problems)

    tiers = {}
    stated = _once_each(_expert_k(entry["expert_k"], layer), BITMAP, layer, count, problems)
    for expert, k in stated.items():
        if is_count(k) and k in TIERS:
            tiers[expert] = k
        else:
            problems.append(
                f"{BITMAP}: layer {layer} expert {expert} has K={show(k)}, not an integer from 2 to 4. "
                + AGAIN
            )
    # Beside expert_k a list may be left out, but none may contradict it.
    read = _once_each if entry.keys() >= TIER_LISTS.keys() else _once
    for expert, k in read(listed, BITMAP, layer, count, problems).items():
        if tiers.get(expert, k) != k:
            problems.append(
                f"{BITMAP}: layer {layer} expert {expert} has K={tiers[expert]} in expert_k, "
                f"but is in the list for K={k}. {AGAIN}"
            )
    return tiers


def sidecar_files(
    files: Collection[str], read: Callable[[str], dict[str, Any]], layer: int, count: int, problems: list[str]
) -> dict[int, str]:
    """Expert -> shard; empty if no sidecar of the layer lists experts. `read` parses one of the `files`."""
    pattern = f"layer-{layer:02}-part-*.json"
    sidecars = sorted(name for name in files if not name.endswith(".safetensors.json"))
    names = [name for name in sidecars if fnmatchcase(name, f"layers/{pattern}")]
    names = names or [name for name in sidecars if fnmatchcase(name, pattern)]
    lists = {name: read(name).get("experts") for name in names}
    if all(experts is None for experts in lists.values()):
        return {}
    listed = [
        (expert, name.removesuffix(".json") + ".safetensors")
        for name, experts in lists.items()
        for expert in _list(experts, name, layer, "experts")
    ]
    return _once_each(listed, str(Path(names[0]).with_name(pattern)), layer, count, problems)


def no_sidecars(layer: int) -> str:
    return (
        f"layers/layer-{layer:02}-part-*.json: layer {layer} has no sidecars that list its experts, "
        f"and there is no {INDEX}. {AGAIN}"
    )


def _list(value: object, source: str, layer: int, key: str) -> list[Any]:
    if not isinstance(value, list):
        raise ArtifactError(f"{source}: {key} of layer {layer} is {show(value)}, expected a list. {AGAIN}")
    return value


def _expert_k(value: object, layer: int) -> Iterable[tuple[object, object]]:
    if isinstance(value, dict):
        return [(int(key) if key.isdecimal() and len(key) < 9 else key, k) for key, k in value.items()]
    return enumerate(_list(value, BITMAP, layer, "expert_k"))


def _once(
    listed: Iterable[tuple[object, T]], source: str, layer: int, count: int, problems: list[str]
) -> dict[int, T]:
    found: dict[int, T] = {}
    twice = set()
    for expert, value in listed:
        if not is_count(expert) or expert >= count:
            raise ArtifactError(
                f"{source}: layer {layer} expert {show(expert)} is not an integer from 0 to {count - 1}. "
                + AGAIN
            )
        if expert in found:
            twice.add(expert)
        found.setdefault(expert, value)
    if twice:
        problems.append(f"{source}: {name_experts(layer, sorted(twice))} is listed twice. {AGAIN}")
    return found


def _once_each(
    listed: Iterable[tuple[object, T]], source: str, layer: int, count: int, problems: list[str]
) -> dict[int, T]:
    found = _once(listed, source, layer, count, problems)
    if missing := [expert for expert in range(count) if expert not in found]:
        problems.append(f"{source}: {name_experts(layer, missing)} is missing. {AGAIN}")
    return found


def name_experts(layer: int, experts: list[int]) -> str:
    """One line for many experts that share a cause."""
    first, *others = experts
    listed = some(map(str, others), most=5)
    return f"layer {layer} expert {first}" + (f" (also {listed})" if others else "")
