"""What an artifact's files tell of the answers that it can give."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from sparkfleet_runtime.artifact.contents import FolderContents
from sparkfleet_runtime.artifact.files import ArtifactError
from sparkfleet_runtime.artifact.integrity import CHAT_TEMPLATE, TOKENIZER_CONFIG, has_chat_template
from sparkfleet_runtime.artifact.shard import Stored, read_header
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.layout import Layout

_NORMS = ("norm.weight", "ln_1.weight", "ln_2.weight", "ln_f.weight")


class Template(TypedDict):
    reasons: bool  # whether a reply may begin with reasoning
    takes_effort: bool  # whether `reasoning_effort` shortens that


class Subject(TypedDict):
    config: dict[str, Any]
    weight_bytes: int
    is_untrained: bool


def describe(layout: Layout, artifact: str) -> Subject:
    contents = FolderContents(layout.artifact(artifact))
    sizes = [(contents.root / shard).stat().st_size for shard in _shards(contents)]
    return Subject(config=contents.config, weight_bytes=sum(sizes), is_untrained=_is_untrained(contents))


def template(layout: Layout, artifact: str, own: str | None) -> Template | None:
    """None if the launch takes no chats. `own` is its --chat-template: a file's name, or else the text."""
    if own:
        text = own
        with suppress(OSError, ValueError):
            text = Path(own).read_text()
    else:
        try:
            text = _stored_template(FolderContents(layout.artifact(artifact)))
        except ArtifactError:  # The sync reports and repairs a damaged file.
            return None
    if not text:
        return None
    takes_effort = "reasoning_effort" in text
    return Template(reasons=takes_effort or "think>" in text, takes_effort=takes_effort)


def _stored_template(contents: FolderContents) -> str:
    if not has_chat_template(contents):
        return ""
    if text := files.read(contents.root / CHAT_TEMPLATE):
        return text
    holders = (contents.optional(name) for name in ("chat_template.json", TOKENIZER_CONFIG))
    return json.dumps([holder.get("chat_template") for holder in holders])


def _shards(contents: FolderContents) -> list[str]:
    """An EXL3 layout with no index also keeps weights in folders."""
    if contents.weight_map is None and contents.is_exl3:
        return [name for name in contents.files if name.endswith(".safetensors")]
    return contents.shards


def _is_untrained(contents: FolderContents) -> bool:
    """A new model's norms hold one value throughout, and the first step of training ends that."""
    names = contents.weight_map or {}
    shard = next((file for name, file in names.items() if name.endswith(_NORMS)), None)
    for candidate in [shard] if shard else contents.shards:
        header = read_header(contents.root, candidate)
        if norms := [stored for name, stored in header.items() if name.endswith(_NORMS)]:
            return all(_is_uniform(contents.root / candidate, stored) for stored in norms)
    return False


def _is_uniform(shard: Path, tensor: Stored) -> bool:
    with shard.open("rb") as file:
        file.seek(tensor.offset)
        data = file.read(tensor.length)
    # Four bytes hold a whole number of values of any type that a norm has.
    return data[4:] == data[:-4]
