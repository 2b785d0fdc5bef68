"""From what a model's files say to what a deploy needs."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from sparkfleet.models import glm, memory, plain
from sparkfleet.models.model import Family, Model
from sparkfleet_runtime.artifact.summary import Summary
from sparkfleet_runtime.node.state import Parallelism

# The first that recognizes a model has it.
_FAMILIES = (glm.FAMILY, plain.FAMILY)


def family_of(config: dict[str, Any]) -> Family:
    return next(family for family in _FAMILIES if family.recognizes(config))


def describe(summary: Summary, name: str, device: str) -> Model:
    """`name` is what the model's source calls it. The small model is for four ranks; see `Model.on`."""
    family = family_of(summary["config"])
    weight_bytes, mtp_bytes = summary["weight_bytes"], summary["mtp_bytes"]
    if summary["exl3"]:
        family = glm.FAMILY  # The parser admits no other, even where the config leaves that unsaid.
    # Until it has been downloaded, only the size of all shards together is known.
    if summary["mtp_experts"] and not mtp_bytes:
        mtp_bytes = glm.mtp_part(summary)
        weight_bytes -= mtp_bytes
    model = Model(
        family=family,
        device=device,
        config=summary["config"],
        exl3=summary["exl3"],
        mtp_experts=summary["mtp_experts"],
        mtp_absence=summary["mtp_absence"],
        served_name=family.served_name or name,
        chat_template=summary["chat_template"],
        defaults=(*family.defaults[device], *memory.USUAL_ARGUMENTS[device]),
        small=None,
        weight_bytes=weight_bytes,
        mtp_bytes=mtp_bytes,
        tensor_sizes=summary["tensor_sizes"],
    )
    return model.on(Parallelism(tensor=4, pipeline=1))


def assumed(device: str) -> Model:
    """What hosts are prepared for until a model is named."""
    return replace(describe(glm.PUBLISHED, "", device), assumed=True)


def folder_name(folder: str) -> str:
    """A snapshot in the Hugging Face cache is named by its commit, so it takes its repository's name."""
    path = Path(os.path.normpath(folder))
    repository = path.parent.parent.name
    if path.parent.name == "snapshots" and repository.startswith("models--"):
        return repository.removeprefix("models--").replace("--", "/")
    return path.name or "model"
