"""How any code that reads a tree gives up on it."""

from sparkfleet_runtime.errors import SparkfleetError


class Conflict(SparkfleetError):
    """The tree has a shape that the patch does not know. The message is the verdict's reason."""

    def __init__(self, reason: str, detail: str = "") -> None:
        """`detail` is shown under the verdict, line by line."""
        super().__init__(reason)
        self.detail = detail
