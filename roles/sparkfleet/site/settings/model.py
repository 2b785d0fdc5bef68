import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from sparkfleet.site.settings.fields import (
    PER_HOST,
    FromEnvironment,
    Port,
    Secret,
    Section,
    Text,
    like,
)

HUB = "hf://"


def source(text: str, revision_setting: str) -> str:
    if text.lower().startswith(HUB):
        repository = text[len(HUB) :].rstrip("/")
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository, re.ASCII):
            raise ValueError(f"expected hf://ORG/NAME, with the commit in {revision_setting}")
        return HUB + repository
    if not text or "://" in text:
        raise ValueError("expected a folder on the controller, HOST:/path or hf://ORG/NAME")
    return text


def _model_source(text: str) -> str:
    return source(text, "sparkfleet_model_revision")


def _revision(text: str) -> str:
    if re.fullmatch("[0-9a-fA-F]{40}", text):
        return text.lower()
    if not re.fullmatch(r"\w[\w.+-]*(/\w[\w.+-]*)*", text):
        raise ValueError("expected a branch, a tag, or a commit's 40 hex digits")
    return text


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


_Folder = Annotated[Text, like(r"(/|~/).*", "a path that starts with / or ~/")]
Revision = Annotated[Text, AfterValidator(_revision)]


class ModelSettings(Section):
    """Model"""

    model: Annotated[Text, AfterValidator(_model_source)] | None = None
    """Any model in safetensors that vLLM serves, or GLM-5.3-Flash with EXL3 experts: a folder on the
    controller, `HOST:/path` on one of the nodes, or `hf://ORG/NAME`."""

    model_revision: Revision | None = None
    """The branch, tag or commit of an `hf://` model, or of a `models--ORG--NAME` folder. By default `main`.
    Quote it: YAML reads some as numbers."""

    model_update: bool = False
    """Move an `hf://` model to its branch's newest commit. Otherwise it
    [stays where it is](artifacts.md#commits). For one run: `--data sparkfleet_model_update=true`."""

    drafter_update: bool = False
    """The same for an `hf://` drafter."""

    trust_remote_code: bool = False
    """Let vLLM run the Python files that come with the model or the drafter, on every node."""

    model_copies: Annotated[tuple[_Folder, ...], BeforeValidator(_listed), PER_HOST] = ()
    """Folders on the node that may already hold some of the model's files. `~` is the login user's home."""

    model_include: Annotated[tuple[Text, ...], BeforeValidator(_listed)] = ()
    """Files of the model or the drafter to send although the plan leaves them out, as patterns such as
    `data/*.npy`. Every user of a node can read them."""

    deep_verify: bool = False
    """Hash every file on every node, and repair what differs. For one run:
    `--data sparkfleet_deep_verify=true`."""

    hub_token: Annotated[Secret | None, FromEnvironment("HF_TOKEN")] = None
    """The token for a private or gated `hf://` model. Keep it in the vault."""

    hub_endpoint: Annotated[
        Annotated[Text, like(r"https?://[^\s/@]+(/\S*)?", "an http:// or https:// URL with no user in it")]
        | None,
        FromEnvironment("HF_ENDPOINT"),
    ] = None
    """A mirror of the Hugging Face Hub, as the nodes reach it."""

    sync_port: Port | None = None
    """The TCP port on which nodes offer each other files during a sync. By default, any free one."""
