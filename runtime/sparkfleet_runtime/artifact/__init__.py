"""Reads model folders, with or without EXL3 experts, with the standard library only.

The controller's check, the node's check and the model loader share this parser, and so its messages.
"""

from sparkfleet_runtime.artifact.files import ArtifactError
from sparkfleet_runtime.artifact.folder import Artifact, open_artifact
from sparkfleet_runtime.artifact.integrity import publisher_hashes
from sparkfleet_runtime.artifact.packed import Cut, Expert, Projection, RankExperts, Span
from sparkfleet_runtime.artifact.report import Report, check

__all__ = [
    "Artifact",
    "ArtifactError",
    "Cut",
    "Expert",
    "Projection",
    "RankExperts",
    "Report",
    "Span",
    "check",
    "open_artifact",
    "publisher_hashes",
]
