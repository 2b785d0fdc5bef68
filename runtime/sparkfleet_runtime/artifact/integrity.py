"""Checks of whole files: against the publisher's sizes and hashes, and those that vLLM opens itself."""

import codecs
import hashlib
import os
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sparkfleet_runtime.artifact import downloads
from sparkfleet_runtime.artifact.config import CONFIG
from sparkfleet_runtime.artifact.contents import Contents, FolderContents
from sparkfleet_runtime.artifact.files import AGAIN, ArtifactError, collecting, opened, show
from sparkfleet_runtime.artifact.index import INDEX, INDEX_LIMIT, Index
from sparkfleet_runtime.artifact.manifest import Claim, Published, size_on_disk
from sparkfleet_runtime.artifact.own import is_loaded
from sparkfleet_runtime.wording import some

NO_TOKENIZER = "There is no tokenizer. To serve, add the model's or give vLLM --tokenizer."
NO_CHAT_TEMPLATE = (
    "There is no chat template, so chat requests will fail and only /v1/completions works. "
    "Unless this is a base model, download its chat_template.jinja or give vLLM --chat-template."
)
MARKED = (
    "starts with a byte order mark, which transformers cannot read. To serve, save it as UTF-8 without one."
)
_TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
_SERVING_JSON = (_TOKENIZER, TOKENIZER_CONFIG, "generation_config.json", "processor_config.json")
CHAT_TEMPLATE = "chat_template.jinja"
_VOCABULARIES = (_TOKENIZER, "vocab.json", "vocab.txt", "tekken.json", ".model", ".tiktoken")


def publisher_hashes(root: str | os.PathLike[str]) -> dict[str, tuple[int, str]]:
    """Relative path -> (bytes, sha256). Where the publisher gives no size, it is that on disk, or 0."""
    folder = Path(root)
    return {
        path: (size_on_disk(folder / path) if claim.size is None else claim.size, claim.sha256)
        for path, claim in FolderContents(folder).published.claims.items()
    }


def weight_claims(contents: Contents) -> dict[str, Claim]:
    return {path: claim for path, claim in contents.published.claims.items() if contents.is_weights(path)}


def check_claims(root: Path, claims: dict[str, Claim], deep: bool, problems: list[str]) -> None:
    def disagreement(path: str) -> str | None:
        source, size, sha256 = claims[path]
        try:
            with opened(root, path) as (file, found):
                if size not in (None, found):
                    return f"{path}: {found:,} bytes, {source} says {size:,}. {AGAIN}"
                if deep and (digest := hashlib.file_digest(file, "sha256").hexdigest()) != sha256:
                    return f"{path}: its sha256 is {digest}, {source} says {sha256}. {AGAIN}"
        except ArtifactError as error:
            return str(error)
        return None

    # One core hashes more slowly than an NVMe disk reads.
    with ThreadPoolExecutor(4) as pool:
        found = list((pool.map if deep else map)(disagreement, sorted(claims)))
    for path, problem in zip(sorted(claims), found, strict=True):
        if problem and not any(earlier.startswith((problem, f"{path}: truncated")) for earlier in problems):
            problems.append(problem)


def check_downloads(contents: FolderContents, paths: Collection[str], problems: list[str]) -> int:
    """Hashes the weights for which a download left a hash. Returns how many files those are."""
    root = contents.root
    known = [path for path in paths if contents.is_weights(path) and downloads.download_of(root, path)]
    known = [path for path in known if os.path.isfile(root / path) and is_loaded(contents, path)]

    def compare(path: str) -> None:
        with collecting(problems), opened(root, path) as (file, _):
            downloads.require_unchanged(root, path, hashlib.file_digest(file, "sha256").hexdigest())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(compare, known))
    return len(known)


def check_unfinished(
    contents: FolderContents, paths: Collection[str], problems: list[str], warnings: list[str]
) -> None:
    """Some downloaders give a file its full size first, so that it looks whole."""
    others = downloads.leftovers(contents.root)
    for working, path in downloads.unfinished(paths).items():
        if is_loaded(contents, path):
            problems.append(
                f"{path}: its download did not finish, as {working} shows. "
                "Let it finish. If it has, delete that file."
            )
        else:
            others.append(working)
    warnings.extend(f"{working}: an unfinished download, so a file may be missing." for working in others)


def coverage_warnings(published: Published, index: Index) -> Iterator[str]:
    """Where the manifest and the index describe different models. The index is what is served."""
    if published.tensor_count not in (None, index.tensor_count):
        stated = f"{published.manifest} says {published.tensor_count:,}"
        yield f"{INDEX}: names {index.tensor_count:,} tensors, {stated}."
    listed = {path for path, claim in published.claims.items() if claim.source == published.manifest}
    unlisted = sorted({str(Path(file)) for file in index.files} - listed)
    if listed and unlisted:
        yield f"{published.manifest}: does not list {some(map(show, unlisted), most=3)}, which {INDEX} uses."


def has_tokenizer(files: Iterable[str]) -> bool:
    return any(path.endswith(_VOCABULARIES) and "/" not in path for path in files)


def has_chat_template(contents: Contents) -> bool:
    if CHAT_TEMPLATE in contents.files or "chat_template.json" in contents.files:
        return True
    return bool(contents.optional(TOKENIZER_CONFIG).get("chat_template"))


def check_serving_files(contents: Contents, problems: list[str], warnings: list[str]) -> None:
    if CONFIG not in contents.files:
        problems.append(f"{CONFIG}: the file is missing. {AGAIN}")
    if not has_tokenizer(contents.files):
        if TOKENIZER_CONFIG in contents.files:
            problems.append(f"{_TOKENIZER}: the file is missing. {AGAIN}")
        else:
            warnings.append(NO_TOKENIZER)
    else:
        with collecting(problems):
            if not has_chat_template(contents):
                warnings.append(NO_CHAT_TEMPLATE)
    for name in (CONFIG, *_SERVING_JSON, CHAT_TEMPLATE):
        if name not in contents.files:
            continue
        with collecting(problems):
            if name in _SERVING_JSON:
                contents.read(name)
            if _starts_with_mark(contents, name) and name != CHAT_TEMPLATE:
                warnings.append(f"{name}: {MARKED}")


def check_index_encoding(contents: Contents, warnings: list[str]) -> None:
    """For a plain model, whose index is read by vLLM and not by our loader."""
    if INDEX in contents.files and _starts_with_mark(contents, INDEX):
        warnings.append(f"{INDEX}: {MARKED}")


def _starts_with_mark(contents: Contents, name: str) -> bool:
    return contents.read_bytes(name, INDEX_LIMIT).startswith(codecs.BOM_UTF8)
