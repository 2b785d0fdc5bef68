"""From the controller to the node where the artifact enters."""

from pathlib import Path

from sparkfleet.release.agent import Node
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.transfer import pool


class Uploader:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._partial = pool.Pool(node.layout).partial

    def send(self, paths: dict[str, Path], sizes: dict[str, int]) -> pool.Receipt:
        before = self._node.call(pool.status)["partial"]
        for digest, size in sizes.items():
            with paths[digest].open("rb") as file:
                for offset in range(file.seek(before.get(digest, 0)), size or 1, files.CHUNK):
                    self._node.call(files.put_chunk, self._partial / digest, offset, file.read(files.CHUNK))
        return self._node.call(pool.settle, sizes, before, None)
