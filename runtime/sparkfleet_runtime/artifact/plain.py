"""The check of a model without EXL3 experts: that all of its weights are there. vLLM checks their shapes."""

import re
from collections import defaultdict

from sparkfleet_runtime.artifact.contents import Contents, FolderContents
from sparkfleet_runtime.artifact.files import AGAIN, ArtifactError, collecting, show
from sparkfleet_runtime.artifact.index import INDEX
from sparkfleet_runtime.artifact.shard import Stored, read_header

_NUMBERED = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})\.safetensors")


def require_shards(contents: Contents) -> None:
    """What the names of the files can tell."""
    if not contents.shards:
        raise ArtifactError(
            "there are no weights in safetensors files. Name a revision that has them, or convert the model."
        )
    if contents.weight_map is not None:
        return
    series = defaultdict(list)
    for shard in contents.shards:
        if numbered := _NUMBERED.fullmatch(shard):
            series[numbered[1], int(numbered[2])].append(shard)
    for (_, count), shards in series.items():
        if len(shards) < count:
            raise ArtifactError(f"{shards[0]}: only {len(shards)} of its {count} files are there. {AGAIN}")


def check_weights(contents: FolderContents, problems: list[str]) -> int:
    """Returns the bytes that all ranks together load, at least."""
    require_shards(contents)
    indexed = defaultdict(list)
    for name, file in (contents.weight_map or {}).items():
        indexed[file].append(name)
    owners: dict[str, str] = {}
    total = 0
    for shard in contents.shards:
        with collecting(problems):
            header = read_header(contents.root, shard)
            total += sum(map(_loaded_bytes, header.values()))
            if absent := [name for name in indexed[shard] if name not in header]:
                raise ArtifactError(f"{shard}: missing {show(absent[0])}, which {INDEX} puts there. {AGAIN}")
            if not header:
                raise ArtifactError(f"{shard}: holds no tensors. {AGAIN}")
            if contents.weight_map is None and (twice := header.keys() & owners.keys()):
                name = min(twice)
                raise ArtifactError(
                    f"{shard}: {show(name)} is also in {owners[name]}, and there is no {INDEX} to choose. "
                    "Remove the file that does not belong."
                )
            owners.update(dict.fromkeys(header, shard))
    return total


def _loaded_bytes(stored: Stored) -> int:
    """Unless told otherwise, vLLM runs a float32 model in 16 bits."""
    return stored.length // 2 if stored.dtype == "F32" else stored.length
