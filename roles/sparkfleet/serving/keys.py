"""Plans the API's keys. A plan names a key, and never shows it."""

import os
from collections.abc import Iterator, Mapping

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.observed import Observed
from sparkfleet.release.plan import Change, Note, Problem
from sparkfleet.site.access import keys_of
from sparkfleet.site.settings.serving import KEY_VARIABLE
from sparkfleet_runtime.node.serving import keys
from sparkfleet_runtime.node.serving.keys import UNNAMED, digest
from sparkfleet_runtime.node.state import Launch
from sparkfleet_runtime.wording import some


def changes(cluster: Cluster, seen: Observed) -> Iterator[Change | Problem]:
    if "api_keys" in cluster.unknown:
        return
    wanted = keys_of(cluster.settings)
    yield from _revived(seen, wanted)
    main = _main_name(seen, wanted)
    for node, survey in seen.surveys.items():
        held = survey["keys"]["digests"]
        digests = {name: digest(key) for name, key in wanted.items()}
        main_digest = None if main is None else digests[main]
        if "api_key" in cluster.unknown and UNNAMED in held:
            # This run only reports, and cannot tell whether that key is the right one.
            main_digest = digests[UNNAMED] = held[UNNAMED]
        if held != digests or survey["key"] != main_digest:
            yield Change([node], _summary(held, digests), node.action(keys.install, wanted, main))


def older_release(cluster: Cluster, seen: Observed, launch: Launch | None) -> Iterator[Note]:
    """Says which keys do not work while that launch serves."""
    wanted = keys_of(cluster.settings)
    if not launch or len(wanted) < 2 or "api_keys" in cluster.unknown:
        return
    if all(node.call(keys.takes_several, launch["release"]) for node in cluster.nodes):
        return
    main = _main_name(seen, wanted)
    others = [name for name in wanted if name != main]
    yield Note(
        f"Release {launch['release']} is from an earlier sparkfleet, and takes only the key "
        f"{main or 'sparkfleet_api_key'}. While it serves, requests with {some(others)} are refused"
    )


def _main_name(seen: Observed, wanted: Mapping[str, str]) -> str | None:
    """The key that an older release takes. It stays the same while it can, so that its users may go on."""
    if UNNAMED in wanted:
        return UNNAMED
    present = [survey["key"] for survey in seen.surveys.values()]
    staying = [name for name, key in wanted.items() if digest(key) in present]
    return next(iter([*staying, *wanted]), None)


def _revived(seen: Observed, wanted: Mapping[str, str]) -> Iterator[Problem]:
    """Whoever has exported a named key for a client would bring it back with their next deploy."""
    if UNNAMED not in wanted or wanted[UNNAMED] != os.environ.get(KEY_VARIABLE, "").strip():
        return
    for survey in seen.surveys.values():
        if name := survey["keys"]["once_named"].get(digest(wanted[UNNAMED])):
            yield Problem(
                None,
                None,
                f"The key {name} is no longer in sparkfleet_api_keys, but {KEY_VARIABLE} holds it in this "
                f"shell, which would keep it valid. Run `unset {KEY_VARIABLE}`.",
            )
            return


def _summary(held: Mapping[str, str], wanted: Mapping[str, str]) -> str:
    """Both hold digests by name. A key that goes on under another name is not said to be withdrawn."""
    old_names = {key: name for name, key in held.items()}
    steps = []
    for name, key in wanted.items():
        if held.get(name) == key:
            continue
        if key in old_names:
            steps.append(f"keep {_called(old_names[key])} valid as {name or 'sparkfleet_api_key'}")
        elif name == UNNAMED:
            steps.append("set the API key (****)")
        else:
            steps.append(f"{'replace' if name in held else 'add'} {_called(name)}")
    for name, key in held.items():
        is_replaced = name in wanted and wanted[name] not in old_names
        if key not in wanted.values() and not is_replaced:
            steps.append(f"withdraw {_called(name)}" if name else "remove the API key")
    summary = ", ".join(steps) or "write the API's keys again"
    return summary if wanted else f"{summary}; the API then asks for none"


def _called(name: str) -> str:
    return f"the API key {name}".strip()
