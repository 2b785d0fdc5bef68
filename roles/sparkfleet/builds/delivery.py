"""What one node lacks of a gathered folder, and sending it."""

from pathlib import Path

from sparkfleet import console
from sparkfleet.builds.recipe import Recipe
from sparkfleet.packages import pythons
from sparkfleet.packages.index import UV
from sparkfleet.packages.supplies import Supplies
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import blocking
from sparkfleet.remote.upload import Uploader
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.artifacts import pool
from sparkfleet_runtime.node.builds import supplies as node_supplies
from sparkfleet_runtime.node.builds.job import Supplied, SuppliedPython
from sparkfleet_runtime.node.builds.releases import BuildResources
from sparkfleet_runtime.node.gauge import Tally
from sparkfleet_runtime.wording import amount, some

_ATTEMPTS = 3


class Delivery:
    """Making one refuses a folder that lacks a file, or in which one that has to be sent is damaged."""

    def __init__(self, supplies: Supplies, recipe: Recipe, node: Node, survey: BuildResources) -> None:
        self._folder = supplies.folder
        self._node = node
        self._survey = survey
        *wheels, uv = supplies.require_wheels([*recipe.pins.values(), UV])
        self.supplied = Supplied(wheels=[wheel.parent.name for wheel in wheels], python=None)
        self.uv_key = uv.parent.name
        needed = wheels if survey["has_uv"] else [*wheels, uv]
        if not survey["has_python"] and not pythons.comes_from_apt(recipe.stack):
            needed = [*needed, self._add_python(supplies)]
        # By hash, which is the name of each file's folder.
        self.files = {file.parent.name: file for file in needed if file.parent.name not in survey["stored"]}
        blocking(lambda: supplies.require_intact(list(self.files.values())))
        self._sizes = {digest: file.stat().st_size for digest, file in self.files.items()}

    @property
    def total_bytes(self) -> int:
        return sum(self._sizes.values())

    @property
    def bytes_left(self) -> int:
        arrived = self._survey["arriving"]
        return sum(max(size - arrived.get(digest, 0), 0) for digest, size in self._sizes.items())

    def summary(self) -> str:
        count = "1 file" if len(self.files) == 1 else f"{len(self.files)} files"
        python = self.supplied["python"]
        remark = f", with Python {python['version']}," if python and python["sha256"] in self.files else ""
        return f"send {count} ({amount(self.bytes_left)}){remark} from {self._folder}"

    def send(self) -> None:
        tally = Tally(self.total_bytes, done=self.total_bytes - self.bytes_left)
        with console.gauge(f"[{self._node.name}] Sending packages", lambda: tally.at(self._arrived())):
            self._send()

    def _arrived(self) -> int:
        arriving = self._node.call(node_supplies.arriving)
        stored = self._survey["stored"]
        return sum(size if key in stored else arriving.get(key, 0) for key, size in self._sizes.items())

    def _send(self) -> None:
        """A file that was cut short is continued, and sent anew if the whole then has another hash."""
        uploader = Uploader(self._node, node_supplies.POOL)
        left = {digest: file for digest, file in self.files.items() if digest not in self._survey["stored"]}
        error = None
        for _ in range(_ATTEMPTS):
            if not left or (error and pool.is_full(error)):
                break
            receipt = uploader.send(left, {digest: self._sizes[digest] for digest in left})
            self._node.call(node_supplies.admit, {digest: left[digest].name for digest in receipt["good"]})
            self._survey["stored"] += receipt["good"]
            left = {digest: file for digest, file in left.items() if digest not in receipt["good"]}
            error = receipt["error"]
        if left:
            names = some([file.name for file in left.values()], most=3)
            raise SparkfleetError(
                f"{self._node.name}: {names} did not arrive: {error or 'the hash is wrong'}. Check the link "
                f"and the node's disk, check {self._folder} with `sparkfleet stack gather`, and deploy again."
            )

    def _add_python(self, supplies: Supplies) -> Path:
        stack = supplies.stack
        found = supplies.python()
        if not found:
            raise supplies.refusal(f"lacks Python {stack.python}, and so does the node")
        build, file = found
        self.supplied["python"] = SuppliedPython(
            version=build.version, machine=stack.machine, sha256=build.sha256
        )
        return file
