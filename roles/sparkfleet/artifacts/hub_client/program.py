"""Runs on a node's system Python, with only the wheels of requirements.lock, and speaks to the Hub.

It reads the repository and then one request a line from standard input, all as JSON. It answers each with
a line that has `result` or `error`, after any lines with a `warning`. `node/artifacts/hub_process.py` is
the other end.
"""

import base64
import io
import json
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import httpx2
import huggingface_hub
from huggingface_hub import HfFileMetadata, RepoFile, constants, errors
from huggingface_hub.file_download import http_get, xet_get
from huggingface_hub.utils._headers import build_hf_headers
from huggingface_hub.utils._http import default_client_factory

_CONFIG = "config.json"
_TRY_AGAIN = (408, 429)


class Repository:
    def __init__(self, endpoint: str, name: str, revision: str, token: str | None) -> None:
        self._endpoint = endpoint
        self._name = name
        self._revision = revision
        self._token: str | bool = token or False  # None would let it look for a token on the node.
        self._first_page: httpx2.URL | None = None
        huggingface_hub.set_client_factory(self._new_client)

    def commit(self) -> str | None:
        """Asked of a file, since a gated repository refuses that and not its description."""
        try:
            return self._metadata(_CONFIG).commit_hash
        except errors.RemoteEntryNotFoundError as error:
            # The list of files then shows what is missing.
            return str(error.response.headers.get(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT, "")) or None

    def files(self, most: int) -> list[dict[str, Any]]:
        api = huggingface_hub.HfApi(endpoint=self._endpoint, token=self._token)
        tree = api.list_repo_tree(self._name, recursive=True, revision=self._revision)
        rows = []
        for file in islice((entry for entry in tree if isinstance(entry, RepoFile)), most):
            sha256 = file.lfs.sha256 if file.lfs else None
            if sha256 and "*" in sha256:
                # A gated repository masks its hashes. Asking for the file gets the reason.
                self._metadata(file.path)
            rows.append({"path": file.path, "size": file.size, "sha256": sha256, "git_id": file.blob_id})
        return rows

    def read(self, path: str, size: int) -> str:
        buffer = io.BytesIO()
        self._metadata(path)
        self._get(path, buffer, size)
        return base64.b64encode(buffer.getvalue()).decode()

    def download(self, path: str, target: str, size: int) -> bool:
        """Continues the file `target`. Returns whether Xet failed, so that HTTP had to take over.

        `hf_hub_download` would start anew after an interruption, so this calls the two functions behind it.
        Xet cannot continue a file, but writes from its start, so HTTP can continue for it.
        """
        xet = self._metadata(path).xet_file_data
        xet_failed = False
        if xet and not constants.HF_HUB_DISABLE_XET and not os.path.getsize(target):
            try:
                headers = build_hf_headers(token=self._token)
                xet_get(incomplete_path=Path(target), xet_file_data=xet, headers=headers, expected_size=size)
            except Exception as error:  # hf_xet raises built-in errors of several kinds.
                _send(warning=f"going on without Xet, which failed: {error}")
                xet_failed = True
        with open(target, "ab") as file:
            self._get(path, file, size)
        return xet_failed

    def _metadata(self, path: str) -> HfFileMetadata:
        """It waits out a server's errors too, which `http_get` does not."""
        return huggingface_hub.get_hf_file_metadata(
            self._url(path), token=self._token, endpoint=self._endpoint, retry_on_errors=True
        )

    def _get(self, path: str, file: BinaryIO, size: int) -> None:
        headers = build_hf_headers(token=self._token) | {"Accept-Encoding": "identity"}
        http_get(self._url(path), file, resume_size=file.tell(), headers=headers, expected_size=size)

    def _url(self, path: str) -> str:
        return huggingface_hub.hf_hub_url(self._name, path, revision=self._revision, endpoint=self._endpoint)

    def _new_client(self) -> httpx2.Client:
        client = default_client_factory()
        client.event_hooks["request"] += [self._stay_on_endpoint, _limit_wait]
        return client

    def _stay_on_endpoint(self, request: httpx2.Request) -> None:
        """Some mirrors name the Hub itself for a list's next page. The token goes to no other host."""
        url, endpoint = request.url, httpx2.URL(self._endpoint)
        if (url.scheme, url.netloc) == (endpoint.scheme, endpoint.netloc):
            if "recursive" in url.params:
                self._first_page = url
        elif self._first_page and "cursor" in url.params:
            request.url = self._first_page.copy_with(query=url.query)
            request.headers["Host"] = endpoint.netloc.decode()
        else:
            request.headers.pop("Authorization", None)


def _limit_wait(request: httpx2.Request) -> None:
    """huggingface_hub would wait for a list of files for ever."""
    if request.extensions["timeout"]["read"] is None:
        request.extensions["timeout"] = httpx2.Timeout(constants.HF_HUB_DOWNLOAD_TIMEOUT).as_dict()


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _send(warning=record.getMessage())


def _send(**message: object) -> None:
    sys.stdout.write(json.dumps(message) + "\n")
    sys.stdout.flush()


def _kind(error: Exception) -> str:
    """Which advice fits, and whether another try may get further."""
    if isinstance(error, errors.GatedRepoError):
        return "gated"
    if isinstance(error, errors.HFValidationError):
        return "missing"
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403):
            return "denied"
        return "busy" if status >= 500 or status in _TRY_AGAIN else "missing"
    if isinstance(error, OSError) and error.errno:
        return "disk"
    return "network" if isinstance(error, httpx2.HTTPError | OSError) else "unusable"


def main() -> None:
    logging.getLogger("huggingface_hub").handlers = [_Forwarder(logging.WARNING)]
    repository = Repository(**json.loads(sys.stdin.readline()))
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        method: Callable[..., object] = getattr(repository, name)
        try:
            _send(result=method(*arguments))
        except Exception as error:
            _send(error=str(error) or type(error).__name__, kind=_kind(error))


if __name__ == "__main__":
    with suppress(BrokenPipeError):
        main()
