"""From what a model's files say to what a deploy needs."""

import os
from dataclasses import replace
from pathlib import Path

from sparkfleet.models import glm, plain
from sparkfleet.models.model import Model
from sparkfleet_runtime.artifact.summary import Summary

# The first that recognizes a model has it.
_FAMILIES = (glm.FAMILY, plain.FAMILY)


def describe(summary: Summary, name: str, device: str) -> Model:
    """`name` is what the model's source calls it."""
    family = next(family for family in _FAMILIES if family.recognizes(summary["config"]))
    if summary["exl3"]:
        family = glm.FAMILY  # The parser admits no other, even where the config leaves that unsaid.
    return Model(
        family=family,
        config=summary["config"],
        exl3=summary["exl3"],
        mtp_experts=summary["mtp_experts"],
        mtp_absence=summary["mtp_absence"],
        served_name=family.served_name or name,
        chat_template=summary["chat_template"],
        defaults=family.defaults[device],
        small=family.small_model(summary, device),
        rank_bytes=summary["weight_bytes"] // 4,
        mtp_rank_bytes=summary["mtp_bytes"] // 4,
    )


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
