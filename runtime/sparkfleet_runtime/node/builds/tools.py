"""uv and Python, on a node that may have neither pip nor a route out."""

import shutil
import zipfile
from pathlib import Path

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.builds import store
from sparkfleet_runtime.node.builds.job import Job, Order
from sparkfleet_runtime.node.layout import Layout


def install_uv(layout: Layout, order: Order, wheel: str, hashes: list[str]) -> None:
    """uv is one program inside its wheel."""
    if store.digest(Path(wheel)) not in hashes:
        raise SparkfleetError(
            f"{wheel} does not have the pinned hash. Repair the folder with `sparkfleet stack wheelhouse`."
        )
    with zipfile.ZipFile(wheel) as archive:
        program = archive.read(f"uv-{order['uv']}.data/scripts/uv")
    files.write(Job(layout, order).uv_program, program, 0o755)


def find_python(job: Job) -> Path:
    """The system's or uv's, never one under somebody's home, where the service user cannot go."""
    name = f"python{job.order['python']}"
    for folder in ("/usr/bin", "/usr/local/bin"):
        if (found := shutil.which(name, path=folder)) and _open_to_all(Path(found).resolve()):
            return Path(found)
    pattern = f"python/cpython-{job.order['python']}.*/bin/{name}"
    if not any(job.shared.glob(pattern)):
        try:
            job.uv(
                f"Fetching {name}", "python", "install", "--no-bin", "--compile-bytecode", job.order["python"]
            )
        except SparkfleetError as error:
            raise SparkfleetError(
                f"This node has no {name}. Add it to the stack's packages, "
                f"or set sparkfleet_python_mirror. {error}"
            ) from None
    return max(job.shared.glob(pattern))


def _open_to_all(path: Path) -> bool:
    return all(part.stat().st_mode & 0o001 for part in (path, *path.parents))
