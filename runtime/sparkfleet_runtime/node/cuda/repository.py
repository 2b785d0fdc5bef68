"""NVIDIA's CUDA repository, as one of apt's sources."""

import re
import urllib.request
from http.client import HTTPException
from pathlib import Path

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.layout import RUN, Layout
from sparkfleet_runtime.node.system import apt

APT = Path("/etc/apt")
_KEY_NAME, _MAX_KEY_BYTES = "3bf863cc.pub", 1 << 16
# With a fingerprint after the keyring, apt trusts that key alone, whatever was downloaded.
_SOURCE = "Types: deb\nURIs: {url}\nSuites: /\nSigned-By: {keyring} {fingerprint}\n"


def is_listed(url: str) -> bool:
    """Under any name: a second entry with another key would break apt altogether."""
    lists = [APT / "sources.list", *APT.glob("sources.list.d/*.list")]
    entries = [line for path in lists for line in _without_comments(path).splitlines()]
    for path in APT.glob("sources.list.d/*.sources"):
        stanzas = re.split(r"\n\s*\n", _without_comments(path))
        entries += [text for text in stanzas if not re.search(r"^enabled:\s*(no|false)", text, re.I | re.M)]
    return any("/compute/cuda/repos/" in entry or url.rstrip("/") in entry for entry in entries)


def add(layout: Layout, url: str, fingerprint: str) -> None:
    """It is listed only once apt has accepted its signature."""
    keyring, draft = APT / "keyrings/sparkfleet-cuda.asc", RUN / "sparkfleet-cuda.sources"
    files.write(keyring, _download(f"{url.rstrip('/')}/{_KEY_NAME}"))
    source = _SOURCE.format(url=url, keyring=keyring, fingerprint=fingerprint)
    files.write(draft, source)
    alone = [f"-oDir::Etc::SourceList={draft}", "-oDir::Etc::SourceParts=-", "--no-list-cleanup"]
    try:
        apt.run_when_unlocked("apt-get", "update", "--error-on=any", *alone)
    except SparkfleetError as error:
        keyring.unlink()
        said = str(error).partition("\n")[2]
        raise SparkfleetError(
            f"{url} was not added: apt cannot read it, or the key {fingerprint} did not sign it. "
            f"Check sparkfleet_cuda_repository and sparkfleet_cuda_key.\n{said}"
        ) from None
    files.write(APT / "sources.list.d" / draft.name, source)


def _download(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=60) as reply:
            return bytes(reply.read(_MAX_KEY_BYTES))
    except (OSError, HTTPException, ValueError) as error:
        remedy = "Give the host a route to it, or name a mirror in sparkfleet_cuda_repository."
        raise SparkfleetError(f"cannot fetch {url}: {error}. {remedy}") from None


def _without_comments(path: Path) -> str:
    return re.sub(r"^[ \t]*#.*\n?|[ \t]#.*", "", files.read(path) or "", flags=re.MULTILINE)
