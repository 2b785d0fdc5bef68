"""Runs a role that an owner wrote, so that its mistakes name its file and line, and not a bug of ours."""

import os
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from inspect import isgenerator

from pyinfra.api.exceptions import DeployError

from sparkfleet.release import command_line
from sparkfleet.release.plan import Change, Item, Note, Problem, Role, Run
from sparkfleet.remote import shell
from sparkfleet.remote.node import Node
from sparkfleet_runtime.errors import InputError, SparkfleetError


def guarded_all(roles: Sequence[Role]) -> tuple[Role, ...]:
    for given in roles:
        if not isinstance(given, Role):
            name = getattr(given, "__name__", type(given).__name__)
            command_line.refuse(
                f'apply was given {name}, which is no role. Put @role("TITLE") above a planner.'
            )
    return tuple(role if _is_ours(role) else guarded(role) for role in roles)


def guarded(role: Role) -> Role:
    return replace(role, plan=partial(_plan, role))


def file_of(role: Role) -> str:
    code = getattr(role.plan, "__code__", None)
    return code.co_filename if code else role.title


@contextmanager
def blaming(file: str) -> Iterator[None]:
    """What a node or a command has failed at passes as it is."""
    try:
        yield
    except (shell.Misuse, DeployError) as error:
        raise InputError(f"{_place(file, error)}: {error}") from None
    except SparkfleetError:
        raise
    except SyntaxError as error:
        place = f"{os.path.relpath(error.filename or file)}:{error.lineno or 1}"
        raise InputError(f"{place}: {type(error).__name__}: {error.msg}") from None
    except Exception as error:
        raise InputError(f"{_place(file, error)}: {type(error).__name__}: {error}") from None


def _is_ours(role: Role) -> bool:
    # pyinfra runs a deploy file under no module's name.
    module = getattr(role.plan, "__module__", None) or ""
    return module.startswith("sparkfleet.")


def _plan(role: Role, run: Run) -> Iterator[Item]:
    file = file_of(role)
    with blaming(file):
        items = role.plan(run)
        if not isinstance(items, Iterable):
            raise shell.Misuse(f"the role {role.title} yields nothing. Yield each Change, Problem and Note.")
        for item in items:
            _check(role, item)
            if isinstance(item, Change):
                yield replace(item, action=partial(_act, file, item.nodes, item.action))
            else:
                yield item


def _check(role: Role, item: object) -> None:
    if not isinstance(item, Item):
        is_several = isgenerator(item) or isinstance(item, list)
        remedy = "Write `yield from` for it" if is_several else "Yield a Change, a Problem or a Note"
        raise shell.Misuse(f"the role {role.title} yields a {type(item).__name__}. {remedy}.")
    if isinstance(item, Problem) and not isinstance(item.node, Node | None):
        raise shell.Misuse(f"the problem {item.message!r} needs one node first, or None.")
    if isinstance(item, Change | Note) and not isinstance(item.diff, str):
        raise shell.Misuse(f"the role {role.title} gives a diff that is not one text. Join its lines.")
    if not isinstance(item, Change):
        return
    is_list = isinstance(item.nodes, Sequence) and all(isinstance(node, Node) for node in item.nodes)
    if not (is_list and item.nodes):
        raise shell.Misuse(f"the change {item.summary!r} needs a list of nodes first, as in [node].")
    if not callable(item.action):
        raise shell.Misuse(f"the change {item.summary!r} needs a function as its action. Do not call it.")


def _act(file: str, nodes: Sequence[Node], action: Callable[[], object]) -> None:
    with blaming(file), shell.changing(nodes):
        action()


def _place(file: str, error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == file]
    shown = os.path.relpath(file)
    return f"{shown}:{lines[-1]}" if lines else shown
