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
_KEYRING, _SOURCE_FILE = "keyrings/sparkfleet-cuda.asc", "sparkfleet-cuda.sources"
_KEY_NAME, _MAX_KEY_BYTES = "3bf863cc.pub", 1 << 16
# With a fingerprint after the keyring, apt trusts that key alone, whatever was downloaded.
_SOURCE = "Types: deb\nURIs: {url}\nSuites: /\nSigned-By: {keyring} {fingerprint}\n"


def is_listed(url: str, toolkit: str) -> bool:
    """Under any name: a second entry with another key would break apt altogether.

    NVIDIA's local repository for this toolkit counts too, since it is there to do without the network.
    """
    local = rf"/cuda-repo-\w+-{toolkit.replace('.', '-')}-local"
    listed = re.compile(f"/compute/cuda/repos/|{re.escape(url.rstrip('/'))}|{local}")
    return any(map(listed.search, _entries()))


def is_listed_by_others() -> bool:
    """Whether one of NVIDIA's repositories is among the sources that sparkfleet did not add."""
    theirs = [entry for entry in _entries() if _KEYRING not in entry]
    return any(re.search("/compute/cuda/repos/|/cuda-repo-", entry) for entry in theirs)


def own_files() -> list[Path]:
    return [APT / "sources.list.d" / _SOURCE_FILE, APT / _KEYRING]


def _entries() -> list[str]:
    lists = [APT / "sources.list", *APT.glob("sources.list.d/*.list")]
    entries = [line for path in lists for line in _without_comments(path).splitlines()]
    for path in APT.glob("sources.list.d/*.sources"):
        stanzas = re.split(r"\n\s*\n", _without_comments(path))
        entries += [text for text in stanzas if not re.search(r"^enabled:\s*(no|false)", text, re.I | re.M)]
    return entries


def obstacle(layout: Layout, url: str) -> str | None:
    """Why the repository is out of this host's reach, if it is. Writes nothing."""
    try:
        _download_key(url)
    except SparkfleetError as error:
        return str(error)
    return None


def add(layout: Layout, url: str, fingerprint: str) -> None:
    """It is listed only once apt has accepted its signature."""
    keyring, draft = APT / _KEYRING, RUN / _SOURCE_FILE
    files.write(keyring, _download_key(url))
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


def _download_key(repository: str) -> bytes:
    url = f"{repository.rstrip('/')}/{_KEY_NAME}"
    try:
        with urllib.request.urlopen(url, timeout=60) as reply:
            return bytes(reply.read(_MAX_KEY_BYTES))
    except (OSError, HTTPException, ValueError) as error:
        remedy = (
            "Give the host a route to it, name a mirror in sparkfleet_cuda_repository, or install NVIDIA's "
            f"local repository on it, {apt.OFFLINE_PAGE}."
        )
        raise SparkfleetError(f"cannot fetch {url}: {error}. {remedy}") from None


def _without_comments(path: Path) -> str:
    return re.sub(r"^[ \t]*#.*\n?|[ \t]#.*", "", files.read(path) or "", flags=re.MULTILINE)
