"""The shards of everything that is not a routed expert, which vLLM loads itself."""

from pathlib import Path

from sparkfleet_runtime.artifact.config import Config
from sparkfleet_runtime.artifact.files import AGAIN, collecting, inside, show
from sparkfleet_runtime.artifact.index import INDEX, Index, is_retained
from sparkfleet_runtime.artifact.shard import Stored, read_header
from sparkfleet_runtime.wording import some


def read_retained(
    root: Path, config: Config, index: Index | None, problems: list[str]
) -> dict[str, dict[str, Stored]]:
    """File -> its retained tensors. Unsliced artifacts keep experts in the same files."""
    shards = _indexed(root, index, problems) if index else _discovered(root, config, problems)
    for file, tensors in shards.items():
        for name, stored in tensors.items():
            if (shape := _expected_shape(name, stored, config)) != stored.shape:
                problems.append(
                    f"{file}: {show(name)} has shape {list(stored.shape)}, expected {list(shape)}. {AGAIN}"
                )
    return shards


def _indexed(root: Path, index: Index, problems: list[str]) -> dict[str, dict[str, Stored]]:
    shards: dict[str, dict[str, Stored]] = {}
    for spelled, names in sorted(index.retained.items()):
        with collecting(problems):
            file = inside(spelled, INDEX)
            header = read_header(root, file)
            shards.setdefault(file, {}).update({name: header[name] for name in names if name in header})
            if absent := [name for name in names if name not in header]:
                missing = some(map(show, absent), most=1)
                problems.append(f"{file}: missing {missing}, which {INDEX} puts there. {AGAIN}")
    return shards


def _discovered(root: Path, config: Config, problems: list[str]) -> dict[str, dict[str, Stored]]:
    shards: dict[str, dict[str, Stored]] = {}
    for path in sorted([*root.glob("*.safetensors"), *root.glob("retained/*.safetensors")]):
        if path.name.startswith((".", "layer-")):
            continue
        with collecting(problems):
            file = str(path.relative_to(root))
            header = read_header(root, file)
            tensors = {name: stored for name, stored in header.items() if is_retained(name, config, file)}
            for other, earlier in shards.items():
                if twice := tensors.keys() & earlier.keys():
                    problems.append(
                        f"{file}: {show(min(twice))} is also in {other}, and there is no {INDEX} to choose. "
                        "Remove the file that does not belong."
                    )
            if tensors:
                shards[file] = tensors
    return shards


def _expected_shape(name: str, stored: Stored, config: Config) -> tuple[int, ...]:
    """The shapes that show retained shards to be another model's, such as a pruned one. vLLM checks all."""
    if name.endswith(".mlp.gate.weight"):
        return (config.num_experts, config.hidden_size)
    return stored.shape
