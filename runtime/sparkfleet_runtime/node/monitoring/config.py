"""What the unit `sparkfleet-metrics` goes by."""

from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.node.layout import Layout

OWN_PATH = "/metrics"
ENGINE_PATH = "/metrics/vllm"


class Config(TypedDict):
    host: str
    port: int
    tls: bool
    links: list[str]  # this node's addresses towards its peers


def config_file(layout: Layout) -> Path:
    return layout.root / "monitoring/metrics.json"


def key_file(layout: Layout) -> Path:
    return layout.secrets / "metrics-key"
