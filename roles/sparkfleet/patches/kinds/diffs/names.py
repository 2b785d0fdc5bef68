"""File names as diffs write them."""

import codecs
import re

NO_FILE = "/dev/null"
_QUOTED = re.compile(rb'"((?:[^"\\]|\\[0-3][0-7]{2}|\\[abfnrtv"\\])*)"')
# A tab ends the name. Where a web page has made spaces of the tab, the date does.
_AFTER_NAME = re.compile(rb"\t| \d{4}-\d\d-\d\d \d\d:\d\d")
_LONGEST_HEADER = 1 << 14


def read_name(text: bytes) -> str:
    """The name at the start of `text`. git writes an unusual one as a C string."""
    if quoted := _QUOTED.match(text):
        name = codecs.decode(quoted[1], "unicode_escape").encode("latin-1")
    elif b"\t" in text:
        name = text.partition(b"\t")[0]
    else:
        name = _AFTER_NAME.split(text)[0].rstrip()
    # git, wheels and the nodes all use UTF-8, whatever the locale here.
    return name.decode()


def header_names(text: bytes) -> tuple[str, str] | None:
    """The names after `diff --git`, if both are of one file. Only that tells which space parts them."""
    for space in re.finditer(b" ", text[:_LONGEST_HEADER]):
        old = read_name(text[: space.start()])
        new = read_name(text[space.end() : _LONGEST_HEADER])
        old_path, new_path = old.partition("/")[2], new.partition("/")[2]
        if old == new or (old_path and old_path == new_path):
            return old, new
    return None
