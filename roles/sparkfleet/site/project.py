"""Where `inventories/` and `deploys/` are: the operator's own, and those that sparkfleet carries."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_STACKS = Path("inventories/stacks")


def template_dir() -> Path:
    """The wheel's copy of the two folders, or the checkout."""
    packaged = _PACKAGE / "template"
    return packaged if packaged.is_dir() else _PACKAGE.parents[1]


def stack_path(name: str) -> Path:
    """A path as it stands. A name is looked up in the current folder's stacks, then in the template's."""
    if "/" in name or name.endswith(".toml"):
        return Path(name).expanduser()
    own, bundled = _STACKS / f"{name}.toml", template_dir() / _STACKS / f"{name}.toml"
    use_own = own.exists() or (_STACKS.is_dir() and not bundled.exists())
    return own if use_own else bundled
