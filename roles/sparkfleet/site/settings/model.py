from typing import Annotated

from sparkfleet.site.settings.fields import FromEnvironment, Secret, Section, Text


class ModelSettings(Section):
    """Model"""

    model: Text | None = None
    """The artifact: a folder on the controller, `HOST:/path` on one of the nodes, or `hf://ORG/NAME`."""

    model_revision: Text | None = None
    """The revision of an `hf://` model. Quote it: YAML reads some hashes as numbers."""

    hub_token: Annotated[Secret | None, FromEnvironment("HF_TOKEN")] = None
    """The token for a private or gated `hf://` model. Keep it in the vault."""
