"""Which files are a model's own. Only those reach the nodes, where every user can read them."""

import json
import os
import re
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from sparkfleet_runtime.artifact.config import CONFIG
from sparkfleet_runtime.artifact.contents import Contents, FolderContents
from sparkfleet_runtime.artifact.downloads import blob_of, download_of
from sparkfleet_runtime.artifact.files import ArtifactError
from sparkfleet_runtime.artifact.index import INDEX
from sparkfleet_runtime.artifact.shard import read_header

# Weights in any format, with their indexes and side files.
_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|h5|keras|msgpack|npz|onnx|onnx[._]data|ot|pb|tflite|gguf|ggml|nemo)"
    r"(\.index\.json)?",
    re.IGNORECASE,
)
_SERVING = re.compile(
    r"""
      (generation_|(video_)?(pre)?processor_|adapter_|(hf_)?quant(ize|ization)?_)?config\.json
    | (params|configuration|special_tokens_map|added_tokens|chat_template|tekken|tokenizer\w*)\.json
    | vocab\.(json|txt|bpe) | merges\.txt | tokenizer\.model\.v\d+ | [^/]+\.(model|tiktoken)
    | .+\.jinja
    | (modeling|configuration|tokenization|(\w+_)?processing)_\w+\.py
    """,
    re.VERBOSE,
)
_EXL3 = re.compile(
    r"""
      (EXL3_MANIFEST|exl3-manifest|tier_bitmap|assembly-status|RELEASE_STATUS|CALIBRATION_COVERAGE)\.json
    | STRUCTURAL_EVIDENCE_MANIFEST\.json | glm53_exl3_\w+\.py
    | (layers/)?layer-\d+(-part-[\w-]+)?\.json | (layers/)?layer-\d+-part-[\w-]+\.safetensors
    | (retained/)?retained-[\w-]+\.safetensors\.json | retained/(manifest|status)\.json
    """,
    re.VERBOSE,
)
_UNINDEXED = re.compile(r"(retained/)?[^/]+\.safetensors")
_DOCUMENTS = re.compile(
    r"(README|LICEN[CS]E|NOTICE|USE_POLICY|PROVENANCE|THIRD_PARTY_NOTICES)(\.md|\.txt)?", re.IGNORECASE
)
_RELATIVE_IMPORT = re.compile(r"^\s*(?:from|import)\s+\..*", re.MULTILINE)
_CODE_LIMIT = 1 << 20


def is_read_by_vllm(path: str) -> bool:
    """A config, a tokenizer's file, a template or the model's code, by its usual name."""
    return bool(_SERVING.fullmatch(path))


def is_loaded(contents: Contents, path: str) -> bool:
    """Whether serving or our check may read it."""
    if path == INDEX or is_read_by_vllm(path) or path in contents.shards:
        return True
    if not contents.is_exl3:
        return False
    if _EXL3.fullmatch(path) or path in contents.listed:
        return True
    return contents.weight_map is None and bool(_UNINDEXED.fullmatch(path))


def of_repository(contents: Contents, paths: Iterable[str], include: Sequence[str] = ()) -> list[str]:
    """All of these were published with the model, so only what is for other programs is left out."""
    return [
        path
        for path in paths
        if is_loaded(contents, path) or _accompanies(contents, path) or _is_included(path, include)
    ]


def of_folder(contents: FolderContents, paths: Collection[str], include: Sequence[str]) -> list[str]:
    """People keep notes, scripts and tokens beside a model, so a file must be known by name or origin."""
    root, code = contents.root, _code(contents, paths)
    downloaded = set(of_repository(contents, [path for path in paths if download_of(root, path)]))
    own = []
    for path in paths:
        is_weights = path.endswith(".safetensors") or _EXL3.fullmatch(path)
        if _is_included(path, include):
            own.append(path)
        elif _is_behind_a_link(root, path) and not is_weights:
            continue
        elif is_loaded(contents, path) or path in code:
            _refuse_odd_link(root, path)
            own.append(path)
        elif (path in downloaded or _DOCUMENTS.fullmatch(path)) and not _leads_out(root, path):
            own.append(path)
    return own


def left_out(paths: Iterable[str], own: Collection[str]) -> list[str]:
    """The others, with a folder's name for all of its files if none of them is taken."""
    taken = set(own)
    entered = {path.partition("/")[0] for path in taken}
    names = set()
    for path in set(paths) - taken:
        top, slash, _ = path.partition("/")
        name = path if top in entered else top + slash
        names.add(name if name.isprintable() else ascii(name))
    return sorted(names)


def _accompanies(contents: Contents, path: str) -> bool:
    """A plain model's folders hold exports for other programs, but also its own code."""
    if _WEIGHTS.fullmatch(path):
        return False
    return contents.is_exl3 or "/" not in path or path.endswith(".py")


def _is_included(path: str, include: Sequence[str]) -> bool:
    return any(fnmatchcase(path, pattern) for pattern in include)


def _code(contents: FolderContents, paths: Collection[str]) -> set[str]:
    """The Python files that a config's auto_map names, and those that they import."""
    modules = {path for path in paths if path.endswith(".py")}
    if not modules:
        return set()
    configs = [path for path in paths if path.endswith(CONFIG) and _SERVING.fullmatch(path)]
    mentions = [json.dumps(contents.read(path).get("auto_map")) for path in configs]
    found: set[str] = set()
    while mentions:
        words = set(re.findall(r"\w+", mentions.pop()))
        for path in sorted(modules - found):
            module = PurePosixPath(path.removesuffix("/__init__.py")).stem
            if module in words and os.path.isfile(contents.root / path):
                found.add(path)
                with (contents.root / path).open(encoding="utf-8-sig", errors="replace") as file:
                    mentions += _RELATIVE_IMPORT.findall(file.read(_CODE_LIMIT))
    return found


def _is_behind_a_link(root: Path, path: str) -> bool:
    return any(os.path.islink(root / parent) for parent in Path(path).parents[:-1])


def _leads_out(root: Path, path: str) -> bool:
    """The links of the Hugging Face cache to its own blobs do not count."""
    if not os.path.islink(root / path) or blob_of(root / path):
        return False
    return not Path(os.path.realpath(root / path)).is_relative_to(os.path.realpath(root))


def _refuse_odd_link(root: Path, path: str) -> None:
    """A link may lead to the same file of another copy, or to one that the check has read as a model's."""
    if not _leads_out(root, path) or path in (CONFIG, INDEX):
        return
    if path.endswith(".safetensors"):
        read_header(root, path)
        return
    target = Path(os.path.realpath(root / path))
    neighbour = (root / path).parent / (root / path).readlink()
    if target.name != Path(path).name and not (neighbour.name == Path(path).name and blob_of(neighbour)):
        raise ArtifactError(
            f"{path}: a link to {target}, which may be no part of the model. "
            "If it is, put a copy in the link's place."
        )
