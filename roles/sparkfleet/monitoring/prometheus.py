"""The files with which Prometheus watches a lab's clusters."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from sparkfleet.site.certificates import Pair
from sparkfleet.site.files import write_whole
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.monitoring.config import ENGINE_PATH, OWN_PATH

CONFIG = "sparkfleet.yml"
RULES = "sparkfleet-alerts.yml"
KEYS = "sparkfleet-keys"
ALERTS = Path(__file__).with_name("alerts.yml")
_HEADER = (
    "# Written by `sparkfleet prometheus`, which replaces this file. Take this line out to keep your edits.\n"
)
_JOBS = {"sparkfleet": OWN_PATH, "sparkfleet-vllm": ENGINE_PATH}


@dataclass(frozen=True)
class Scraped:
    """One cluster."""

    name: str
    targets: Mapping[str, str]  # each host's address and port
    key: str = field(repr=False)
    tls: Pair | None = None


def write(folder: Path, clusters: Sequence[Scraped]) -> tuple[list[Path], list[str]]:
    """Returns the files, and a line for each that was left. Paths in them are relative, so they can move."""
    jobs = [_job(cluster, job) for cluster in clusters for job in _JOBS]
    document = {"rule_files": [RULES], "scrape_configs": jobs}
    texts = {CONFIG: _HEADER + yaml.safe_dump(document, sort_keys=False), RULES: _HEADER + ALERTS.read_text()}
    for name in texts:
        _require_ours(folder / name)
    texts |= {_chain_name(cluster): cluster.tls.chain for cluster in clusters if cluster.tls}

    (folder / KEYS).mkdir(parents=True, exist_ok=True)
    # The folder may well lie in the lab's repository.
    ignore = folder / KEYS / ".gitignore"
    if files.read(ignore) != "*\n":
        files.write(ignore, "*\n")
    write_whole({folder / name: text.encode() for name, text in texts.items()})
    written = [folder / name for name in texts]
    notes = []
    for cluster in clusters:
        path = folder / _key_name(cluster)
        if _write_key(path, cluster.key):
            written.append(path)
        else:
            notes.append(f"{path} is not yours, so it was left. If the key has changed, delete it first.")
    return written, notes


def _write_key(path: Path, key: str) -> bool:
    """A file keeps the owner, the group and the mode with which Prometheus can read it."""
    if not path.exists():
        files.write(path, key, 0o600)
    elif os.access(path, os.W_OK):
        path.write_text(key)
    else:
        return False
    return True


def _require_ours(path: Path) -> None:
    if path.exists() and not (files.read(path) or "").startswith(_HEADER):
        raise InputError(f"{path} is yours, so nothing was written. Move it away, or name another --output.")


def _job(cluster: Scraped, job: str) -> dict[str, Any]:
    """Each cluster has its own key, and so its own job. The label `job` is the same for all."""
    config: dict[str, Any] = {
        "job_name": f"{job}/{cluster.name}",
        "scrape_interval": "15s",
        "scrape_timeout": "10s",
        "metrics_path": _JOBS[job],
        "authorization": {"credentials_file": _key_name(cluster)},
    }
    if cluster.tls:
        # Every node shows the API's certificate, whatever its own name is.
        name = cluster.tls.certificate.names[0].replace("*", "metrics")
        config["scheme"] = "https"
        config["tls_config"] = {"ca_file": _chain_name(cluster), "server_name": name}
    config["static_configs"] = [
        {"targets": [target], "labels": {"job": job, "cluster": cluster.name, "host": host}}
        for host, target in cluster.targets.items()
    ]
    return config


def _key_name(cluster: Scraped) -> str:
    return f"{KEYS}/{cluster.name}.key"


def _chain_name(cluster: Scraped) -> str:
    return f"sparkfleet-{cluster.name}.crt"
