"""Bytecode for an environment. The service cannot write any, so without it every start would compile.

uv's --compile-bytecode would compile every installed file for each new environment, before it is patched.
This runs once after the patches, skips what is seldom imported, and links what an earlier release has.
"""

import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sparkfleet_runtime.node import gauge
from sparkfleet_runtime.node.builds import contents, folders
from sparkfleet_runtime.node.builds.job import Job

_BATCH_FILES = 400  # Each batch starts a Python, and counts as done when that ends.
# Half of all the source text, of which a start imports a handful of files at most.
_RARELY_IMPORTED = re.compile(
    r"(^|/)(tests?|benchmarks?|examples?)/"
    r"|^(torch/(testing/_internal|onnx)|pygments/lexers|dns/rdtypes)/"
    r"|^(transformers|vllm)/models/(?!auto/|common/|glm)[^/]+/"
    r"|^(vllm|sympy)/(model_executor/models/(?!glm|interfaces|registry|utils|config|__)|physics/|stats/)"
)


def make(job: Job) -> None:
    """Take it from sibling environments where they hold the very same source file; compile the rest."""
    siblings = folders.ours(job.layout, job.folder.parent.name)
    siblings.sort(key=os.path.getmtime, reverse=True)
    inside = job.site.relative_to(job.folder)
    donors = [str(other / inside) for other in siblings if contents.has_sound_bytecode(other)]
    tag = "cpython-" + job.order["python"].replace(".", "")
    left = [path for path in _sources(job.site) if not _borrow(str(job.site), path, donors, tag)]
    job.note(f"Compiling {len(left)} Python files")
    compile_files(job, [job.site / path for path in left])


def compile_files(job: Job, files: Sequence[Path]) -> None:
    workers = min(len(os.sched_getaffinity(0)), 16, len(files) // 100 + 1)
    batches = max(workers, len(files) // _BATCH_FILES)
    tally = gauge.Tally(len(files), "files")

    def work(start: int) -> None:
        batch = files[start::batches]
        # Packages carry files that are not meant to compile, so the exit status says nothing.
        subprocess.run(
            [job.python, "-I", "-S", "-X", "utf8", "-W", "ignore", "-m", "compileall", "-qq", "-i", "-"],
            input=b"".join(os.fsencode(file) + b"\n" for file in batch),
            env=job.environment(),
            capture_output=True,
        )
        tally.add(len(batch))

    with gauge.showing("Compiling Python", tally.text), ThreadPoolExecutor(workers) as pool:
        list(pool.map(work, range(batches)))


def _sources(site: Path) -> Iterator[str]:
    for folder, _, names in os.walk(site):
        prefix = f"{folder}/"[len(str(site)) + 1 :]
        paths = (prefix + name for name in names if name.endswith(".py"))
        yield from (path for path in paths if not _RARELY_IMPORTED.search(path))


def _borrow(site: str, path: str, donors: Sequence[str], tag: str) -> bool:
    """Links a donor's bytecode for the file. Paths are strings, since `Path` is slow for ten thousand."""
    folder, name = os.path.split(path)
    cache = os.path.join(folder, "__pycache__")
    compiled = f"{cache}/{name[:-3]}.{tag}.pyc"
    for donor in donors:
        try:
            if os.path.samefile(f"{site}/{path}", f"{donor}/{path}"):
                os.makedirs(f"{site}/{cache}", exist_ok=True)
                os.link(f"{donor}/{compiled}", f"{site}/{compiled}")
                return True
        except FileExistsError:
            return True
        except OSError:
            continue
    return False
