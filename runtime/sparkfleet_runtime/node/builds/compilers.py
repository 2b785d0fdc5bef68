"""Compiling, inside the unfinished environment: so against the very packages that the result will meet."""

import os
import pwd
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.builds import environment, store
from sparkfleet_runtime.node.builds.job import Job, Order, Tree
from sparkfleet_runtime.node.layout import BUILDER, Layout
from sparkfleet_runtime.node.process import run
from sparkfleet_runtime.node.system import base
from sparkfleet_runtime.wording import amount

GIB = 1 << 30
_RESERVE = 2 * GIB  # left to whatever else runs, a serving model above all
_FUSED = "sparkfleet_runtime.experts.fused.build"

# exllamav3's own build, with its own sources and flags, but without the rest of the package.
EXLLAMAV3_BUILD = """
import importlib, importlib.util, sys
from torch.utils import cpp_extension
load = cpp_extension.load
cpp_extension.load = lambda *a, **k: load(*a, **{**k, "verbose": True, "build_directory": sys.argv[1]})
sys.modules["exllamav3"] = importlib.util.module_from_spec(importlib.util.find_spec("exllamav3"))
importlib.import_module("exllamav3.ext")
"""


def free_memory() -> int:
    found = re.search(r"^MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text(), re.MULTILINE)
    return int(found[1]) * 1024 if found else 0


def job_count(free: int, cores: int, job_gib: float) -> int:
    """How many compilers fit in memory, which on a Spark is also the GPU's."""
    fitting = int((free - _RESERVE) / (job_gib * GIB))
    if fitting < 1:
        raise SparkfleetError(
            f"Only {amount(free)} of memory is free, and one compiler needs {job_gib:g} GiB beside a "
            f"reserve of {_RESERVE // GIB}. Run deploys/stop.py first, or lower sparkfleet_build_job_gib."
        )
    return min(cores, fitting)


def wheel(layout: Layout, order: Order, tree: Tree, key: str, job_gib: float) -> None:
    """Build a source tree, patched, into the store."""
    job = Job(layout, order)
    jobs = _jobs(job_gib)
    with _work_folder(job, key) as work:
        environment.unpack(job, tree, work / "source")
        build_unpacked(job, work, tree, key, jobs, {})


def build_unpacked(job: Job, work: Path, tree: Tree, key: str, jobs: int, env: Mapping[str, str]) -> None:
    """Builds the tree in `work/source` into the store, with whatever objects an earlier attempt left."""
    shutil.rmtree(work / "built", ignore_errors=True)
    project = work / "source" / tree["subdirectory"]
    options = ["--wheel", "--no-build-isolation", "--no-sources", "--force-pep517", "--offline"]
    arguments: list[str | Path] = ["--python", job.python, "--out-dir", work / "built", project]
    doing = f"Building {tree['name']} with {jobs} jobs"
    _compile(job, work, doing, [job.uv_program, "build", *options, *arguments], {**env, **_limits(jobs)})
    _keep(job.layout, key, next((work / "built").glob("*.whl")))


def builder_home(layout: Layout) -> Path:
    """It lasts, since Triton's build downloads an LLVM there."""
    return layout.root / "builds/home"


def exllamav3_extension(layout: Layout, order: Order, key: str, job_gib: float) -> None:
    """Build what exllamav3 would otherwise compile on its first import, into the store."""
    job = Job(layout, order)
    limits = _limits(_jobs(job_gib))
    _require_nvcc(job)
    with _work_folder(job, key) as work:
        doing = f"Compiling exllamav3's extension with {limits['MAX_JOBS']} jobs"
        _compile(job, work, doing, [job.python, "-I", "-u", "-c", EXLLAMAV3_BUILD, work], limits)
        _keep(layout, key, work / "exllamav3_ext.so")


def fused_kernel(layout: Layout, order: Order, job_gib: float) -> str | None:
    """Build the runtime's own kernel beside its source. Serving can do without, so a failure is returned."""
    job = Job(layout, order)
    try:
        _require_nvcc(job)
        limits = _limits(_jobs(job_gib))
        job.run("Compiling the fused expert kernel", [job.python, "-I", "-m", _FUSED], limits, heavy=True)
    except SparkfleetError as error:
        return str(error)
    return None


def _compile(job: Job, work: Path, doing: str, argv: list[str | Path], limits: dict[str, str]) -> None:
    """Builds as a user of its own, since root and the service user can read the API key."""
    home = builder_home(job.layout)
    base.add_user(BUILDER, home)
    home.mkdir(mode=0o700, exist_ok=True)
    shutil.chown(home, BUILDER, BUILDER)
    run(["chown", "--recursive", "--no-dereference", f"{BUILDER}:", work], timeout=None)
    account = {"HOME": str(home), "USER": BUILDER, "LOGNAME": BUILDER, "UV_CACHE_DIR": str(work / "uv-cache")}
    job.run(doing, argv, limits | account, heavy=True, user=BUILDER)


def _jobs(job_gib: float) -> int:
    return job_count(free_memory(), len(os.sched_getaffinity(0)), job_gib)


def _limits(jobs: int) -> dict[str, str]:
    names = ("MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL", "CARGO_BUILD_JOBS")
    return dict.fromkeys(names, str(jobs)) | {"NVCC_THREADS": "1"}


def _require_nvcc(job: Job) -> None:
    nvcc = Path(job.order["env"]["CUDA_HOME"], "bin/nvcc")
    if not nvcc.exists():
        raise SparkfleetError(f"There is no {nvcc}. Run deploys/provision.py, or set sparkfleet_cuda_home.")


@contextmanager
def _work_folder(job: Job, key: str) -> Iterator[Path]:
    """Makes an empty folder for one build under sparkfleet's root, since /tmp may be in memory."""
    work = job.shared / "work" / key
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir(parents=True)
    try:
        yield work
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _keep(layout: Layout, key: str, file: Path) -> None:
    """A copy, so that the builder owns nothing in the store."""
    if file.stat().st_uid != pwd.getpwnam(BUILDER).pw_uid:
        raise SparkfleetError(
            f"The build left {file} as a link to a file that is not its own. Mend the fork."
        )
    shutil.copyfile(file, Path(store.expect(layout, key), file.name))
    store.accept(layout, key)
