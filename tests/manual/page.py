"""One page of the manual, followed from top to bottom."""

import re

from tests.manual.reader import examples

# The answer to each "Make these changes?".
YES = "y\n" * 3


class Page:
    """`owner` has `folder`, `adapted(text)` and `type(commands, typed)`."""

    def __init__(self, name, owner):
        self.name, self.owner = name, owner
        self.unread = examples(name)
        self.output = ""

    def take(self, languages, words=""):
        """The next block, which must hold these words. They keep the test in step with the page."""
        assert self.unread, f"{self.name} has no more blocks"
        language, block = self.unread.pop(0)
        assert language in languages and words in block, f"{self.name} goes on with:\n{block}"
        return self.owner.adapted(block)

    def save(self, name):
        """Writes the next block to the file that its first line names."""
        block = self.take(("yaml", "toml"), name)
        path, *remark = block.splitlines()[0].removeprefix("# ").split(", ")
        with (self.owner.folder / path).open("a" if remark == ["at its end"] else "w") as file:
            file.write(block)

    def run(self, words, status=0, typed=YES):
        """Runs the next block. If the page shows output right after it, that must be in what it printed."""
        done = self.owner.type(self.take(("sh",), words), typed)
        self.output = done.stdout
        assert done.returncode == status, self.output
        assert "Traceback" not in self.output
        if self.unread and self.unread[0][0] == "":
            for line in self.take(("",)).splitlines():
                assert is_printed(line, self.output), f"{self.name} shows {line!r}:\n{self.output}"
        return self.output

    def turn_to(self, words):
        """For a test of one step. Such a page is never finished."""
        while words not in self.unread[0][1]:
            del self.unread[0]

    def finish(self):
        assert not self.unread, f"Nothing runs this block of {self.name}:\n{self.unread[0][1]}"


def is_printed(line, output):
    """On a page, "..." stands for any part of a line."""
    pattern = ".*".join(re.escape(part.strip()) for part in _without_figures(line).split("..."))
    return any(re.search(pattern, _without_figures(printed)) for printed in output.splitlines())


def _without_figures(text):
    """Times, sizes, ids and the widths of columns differ from run to run."""
    return " ".join(re.sub(r"\b[0-9a-f]{12,}\b|\d+", "0", text).split())
