"""A merge that has stopped at a conflict: what is left to do, and going on from it."""

from sparkfleet.patches.workspace.messages import patch_named
from sparkfleet.patches.workspace.repository import Repository, has_markers


def go_on(repository: Repository) -> None:
    """Takes the files as resolved if they are, and picks the next patches up to the next conflict."""
    if repository.is_rebasing and not _unresolved(repository):
        repository.continue_rebase()


def what_is_left(repository: Repository) -> str:
    """Empty if no merge is open."""
    lines = _unresolved(repository)
    if not lines and not repository.is_rebasing:
        return ""
    message = repository.stopped_at()
    name = patch_named(message) or message.partition("\n")[0] or "The merge"
    if not lines:
        return f"The rebase in {repository.folder} has stopped. See `git status` there."
    return "\n".join([f"{name} conflicts in {repository.folder}:", *lines])


def _unresolved(repository: Repository) -> list[str]:
    lines = []
    for path, stages in repository.unmerged().items():
        file = repository.folder / path
        if not file.is_file():
            continue
        content = file.read_bytes()
        # git leaves no markers in these, so only the operator can say that they are resolved.
        if 2 not in stages:
            lines.append(f"  {path}: upstream no longer has it. Move the change, and delete the file")
        elif 3 not in stages:
            lines.append(f"  {path}: the patch deletes it, and upstream changed it. Delete or `git add` it")
        elif b"\0" in content:
            lines.append(
                f"  {path}: both changed this binary file. Put the right one there, and `git add` it"
            )
        elif has_markers(content):
            lines.append(f"  {path}: resolve the places between <<<<<<< and >>>>>>>")
    return lines
