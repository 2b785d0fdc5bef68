"""The build itself. It may be killed anywhere, and goes on with what it has compiled when it runs again."""

import re
import shutil
from pathlib import Path

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files, fusions
from sparkfleet_runtime.node.builds import compilers, environment, folders, release_record, store
from sparkfleet_runtime.node.builds.job import Job, StepKilled
from sparkfleet_runtime.node.fusions_build import order, progress
from sparkfleet_runtime.node.fusions_build.order import Compilation, Work
from sparkfleet_runtime.node.layout import BUILDER, Layout
from sparkfleet_runtime.node.process import run

_COMPILING = ".sparkfleet-compiling"  # marks an environment that has all that the compiler needs
# How GCC, its linker, a shell, Python and uv say that a program of theirs was killed.
_KILLED = re.compile(
    r"(Killed|Terminated) signal terminated|terminated with signal (9|15)\b|^\s*Killed$|\bSIG(KILL|TERM)\b"
)


class Killed(Exception):
    """Something ended a compiler, which says nothing of the source."""


def job_for(layout: Layout, work: Work) -> Job:
    """Scripts may be running in an environment whose record is lost, so that one is built beside it."""
    folder = layout.root / work["order"]["folder"]
    is_occupied = folder.exists() and (layout.is_complete(folder) or folders.is_in_use(folder))
    return Job(layout, work["order"] | {"anew": is_occupied and not _is_built(layout, folder)})


def has_to_compile(layout: Layout, work: Work) -> bool:
    if _is_built(layout, layout.root / work["order"]["folder"]):
        return False
    return any(not store.find(layout, compilation["key"]) for compilation in work["compilations"])


def build_and_adopt(job: Job, work: Work, jobs: int) -> None:
    if not _is_built(job.layout, job.destination):
        _build(job, work, jobs)
    job.say("Verifying the fusions")
    fusions.adopt(job.layout, job.destination.name, work["inputs"])


def has_objects(layout: Layout) -> bool:
    return any(_work_folders(layout).glob("*"))


def drop_objects(layout: Layout, kept: list[str]) -> None:
    """Removes the work folders of all compilations but those with these keys."""
    for folder in _work_folders(layout).glob("*"):
        if folder.name not in kept:
            shutil.rmtree(folder)


def drop_unfinished(layout: Layout, kept: str | None) -> None:
    """Removes the environments that were never completed, but for the one with this id."""
    for folder in folders.ours(layout, fusions.GROUP):
        if folder.name != kept and not layout.is_complete(folder) and not folders.is_in_use(folder):
            folders.remove(layout, folder)


def _is_built(layout: Layout, folder: Path) -> bool:
    return layout.is_complete(folder) and release_record.read(folder) is not None


def _build(job: Job, work: Work, jobs: int) -> None:
    layout, mark = job.layout, job.folder / _COMPILING
    if not mark.exists():
        environment.create(layout, job.order, work["lock"])
        for key in work["wheels"]:
            environment.add_wheel(layout, job.order, key, [])
        for tree in work["checkouts"]:
            environment.add_checkout(layout, job.order, tree)
    for compilation in work["compilations"]:
        if not store.find(layout, compilation["key"]):
            _set_mark(mark)
            _compile(job, compilation, jobs)
        mark.unlink(missing_ok=True)
        environment.add_wheel(layout, job.order, compilation["key"], [])
    environment.add_runtime(layout, job.order, work["runtime_name"], order.runtime_wheel(work))
    compiled = [compilation["tree"]["name"] for compilation in work["compilations"]]
    environment.finish(layout, job.order, work["record"], compiled)


def _compile(job: Job, compilation: Compilation, jobs: int) -> None:
    folder = _work_folders(job.layout) / compilation["key"]
    unpacked = folder / "unpacked"
    is_resumed = unpacked.exists()
    if not is_resumed:
        shutil.rmtree(folder, ignore_errors=True)
        environment.unpack(job, compilation["tree"], folder / "work/source")
        _set_mark(unpacked)
    variables = _variables(job.layout, compilation["env"])
    try:
        compilers.build_unpacked(
            job, folder / "work", compilation["tree"], compilation["key"], jobs, variables
        )
    except SparkfleetError as error:
        _, lines = progress.last_step(job.log)
        if isinstance(error, StepKilled) or any(map(_KILLED.search, lines)):
            raise Killed from None
        shutil.rmtree(folder)
        # Triton takes any of these downloads for whole, unlike LLVM's.
        downloads = compilers.builder_home(job.layout) / ".triton/nvidia"
        run(["rm", "-rf", downloads], timeout=None, check=False, user=BUILDER)
        if not is_resumed:
            raise
        job.say("Compiling anew, since the interruption may have left a file cut short")
        _compile(job, compilation, jobs)
    else:
        shutil.rmtree(folder)


def _variables(layout: Layout, given: dict[str, str]) -> dict[str, str]:
    """They are set here and not in the stack, of which labs hold copies. What the stack gives wins."""
    defaults = {"TRITON_HOME": str(compilers.builder_home(layout)), "TRITON_PARALLEL_LINK_JOBS": "1"}
    cmake = f"-DTRITON_BUILD_UT=OFF {given.get('TRITON_APPEND_CMAKE_ARGS', '')}"
    return defaults | given | {"TRITON_APPEND_CMAKE_ARGS": cmake.strip()}


def _set_mark(mark: Path) -> None:
    """After a power cut it must not stand over files that never reached the disk."""
    run(["sync", "--file-system", mark.parent], timeout=None)
    files.write(mark, b"")


def _work_folders(layout: Layout) -> Path:
    return layout.root / "builds/work/fusions"
