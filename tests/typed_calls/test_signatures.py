"""Values travel to a node as JSON, so mypy is right about a call only if JSON keeps what its types name."""

import ast
from collections.abc import Mapping, Sequence
from inspect import isfunction
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    Any,
    Literal,
    NotRequired,
    TypedDict,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

import pytest

import sparkfleet
from sparkfleet_runtime.artifact.summary import Summary
from sparkfleet_runtime.node.bench.weights import Weights
from sparkfleet_runtime.node.builds import environment
from sparkfleet_runtime.node.checks.order import Subject
from sparkfleet_runtime.node.cuda import setup
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.machine import Machine
from sparkfleet_runtime.node.serving import report
from sparkfleet_runtime.node.serving.exam import subject
from sparkfleet_runtime.node.state import State, Terms
from sparkfleet_runtime.node.system import facts

ROLES = Path(sparkfleet.__file__).parent
# The wire carries bytes in base64.
PLAIN = (str, int, float, bool, bytes, NoneType)
UNTYPED = {
    # These hold a model's config.json, whose shape is its publisher's.
    (Summary, "config"),
    (Weights, "config"),
    (subject.Subject, "config"),
    (Subject, "model"),
    (Subject, "drafter"),
    # These hold any few fields of a Launch, which is checked in its own right.
    (State, "abandoned"),
    (Terms, "abandon"),
}


def remote_functions():
    """Those of the node's functions that the controller names without calling them itself.

    That covers every one given to `call` or `action`, also by way of a variable or a helper.
    """
    found = set()
    for path in ROLES.rglob("*.py"):
        text = path.read_text()
        if "sparkfleet_runtime.node" not in text:
            continue
        parts = list(ast.walk(ast.parse(text)))
        names = from_the_runtime(parts)
        called = {part.func for part in parts if isinstance(part, ast.Call)}
        for part in parts:
            if part not in called and is_remote(value := resolve(part, names)):
                found.add(value)
    return found


def from_the_runtime(parts):
    """The module itself is not imported: it may have gevent patch this process."""
    imports = [part for part in parts if isinstance(part, ast.Import | ast.ImportFrom)]
    ours = [part for part in imports if "sparkfleet_runtime" in ast.unparse(part)]
    names = {}
    exec(compile(ast.Module(ours, []), "imports", "exec"), names)
    return names


def resolve(part, names):
    if isinstance(part, ast.Name):
        return names.get(part.id)
    if isinstance(part, ast.Attribute):
        return getattr(resolve(part.value, names), part.attr, None)
    return None


def is_remote(value):
    if not isfunction(value) or not value.__module__.startswith("sparkfleet_runtime.node."):
        return False
    return next(iter(get_type_hints(value).values())) in (Layout, Machine)


def faults(hint, may_be_untyped=False):
    """The parts of a type that JSON would not give back as they were."""
    origin, arguments = get_origin(hint), get_args(hint)
    if hint in PLAIN or (may_be_untyped and hint in (Any, object)):
        return
    if is_typeddict(hint):
        for name, field in get_type_hints(hint).items():
            for fault in faults(field, (hint, name) in UNTYPED):
                yield f"{hint.__name__}.{name}: {fault}"
    elif origin is Literal:
        for value in arguments:
            yield from faults(type(value))
    elif origin in (list, Union, UnionType) or (origin is dict and arguments[0] is str):
        for argument in arguments:
            yield from faults(argument, may_be_untyped)
    else:
        yield str(hint)


def test_every_remote_function_names_only_what_json_gives_back():
    functions = remote_functions()
    # One that is passed directly, one through a helper and one through a loop's variable.
    assert {facts.gather, environment.add_wheel, setup.set_sysctls} <= functions

    found = []
    for function in functions:
        _, *hints = get_type_hints(function).items()
        for name, hint in hints:
            found += [f"{function.__module__}.{function.__name__}, {name}: {fault}" for fault in faults(hint)]
    assert not found, "\n".join(sorted(found))


class Nested(TypedDict):
    pairs: NotRequired[list[tuple[int, str]]]


@pytest.mark.parametrize(
    "hint",
    [
        tuple[int, str],
        set[str],
        Path | None,
        dict[int, str],
        dict[str, Any],
        list,
        object,
        Sequence[str],
        Mapping[str, str],
        list[Nested],
        Layout,
    ],
    ids=str,
)
def test_a_type_that_json_changes_or_that_hides_one_is_a_fault(hint):
    assert list(faults(hint))


def test_a_report_is_sent_with_all_its_fields_even_if_an_older_watchdog_wrote_others():
    fields = report.parse({"rank": 2, "dropped_since": True})
    assert fields.keys() >= report.Report.__annotations__.keys()
    assert fields["rank"] == 2
