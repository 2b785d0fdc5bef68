"""A launch by the names that its owner knows: versions and a model, where the nodes go by hashes."""

import re
from dataclasses import dataclass

from sparkfleet.cluster.cluster import count_hosts
from sparkfleet.cluster.profiles import named
from sparkfleet_runtime.node.builds.release_record import ReleaseRecord
from sparkfleet_runtime.node.state import Label, Launch, Selection, profile_of

_HASH = re.compile(r"\b([0-9a-f]{12})[0-9a-f]{28,52}\b")


@dataclass(frozen=True)
class Described:
    launch: Launch
    selection: Selection
    label: Label

    @property
    def versions(self) -> dict[str, str]:
        return {name: shortened(pin) for name, pin in self.label["sources"].items()}

    @property
    def engine(self) -> str:
        """As in "vllm 0.35.0". A stack may call its fork of vLLM anything."""
        versions = self.versions
        names = sorted((name for name in versions if "vllm" in name.lower()), key=len)[:1] or list(versions)
        return ", ".join(f"{name} {versions[name]}" for name in names) or f"release {self.launch['release']}"

    @property
    def model(self) -> str:
        return self.label.get("model") or self.launch["served_name"]

    @property
    def title(self) -> str:
        return f"{self.model} with {self.engine}"

    @property
    def profile(self) -> str:
        return profile_of(self.selection)

    def news_since(self, before: "Described | None") -> str:
        """What sets it apart most, as in "switch to ..."."""
        if not before:
            return self.title
        parts = []
        if self.launch["release"] != before.launch["release"]:
            parts.append(self._new_release(before))
        if self.launch["artifact"] != before.launch["artifact"]:
            parts.append(f"another version of {self.model}" if self.model == before.model else self.model)
        if parts:
            return " and ".join(parts)
        if self.profile != before.profile:
            return named(self.profile)
        if self.launch["addresses"] != before.launch["addresses"]:
            return f"new ranks on {count_hosts(len(self.launch['addresses']))}"
        return "new settings"

    def switch_from(self, before: "Described | None") -> str:
        """The subject of a sentence on its trial."""
        if before and self.launch == before.launch:
            return f"The new start of {self.title}"
        return f"The switch to {self.news_since(before)}"

    def _new_release(self, before: "Described") -> str:
        moved = [f"{name} {pin}" for name, pin in self.versions.items() if before.versions.get(name) != pin]
        if moved:
            return ", ".join(moved)
        if patch_changes(before.label, self.label):
            return f"{self.engine} with other patches"
        return f"another build of {self.engine}"


def patch_changes(old: Label, new: Label) -> list[str]:
    before, after = old["patches"], new["patches"]
    lines = [f"patch dropped: {name}" for name in before if name not in after]
    for name, digest in after.items():
        if name not in before:
            lines.append(f"patch added: {name}")
        elif digest and before[name] and digest != before[name]:
            lines.append(f"patch edited: {name}")
    return lines


def label_of_release(record: ReleaseRecord) -> Label:
    digests = [change["digest"] for change in record.get("changes", [])] or [""] * len(record["patches"])
    pairs = zip(record["patches"], digests, strict=False)
    patches = {patch["name"]: digest for patch, digest in pairs if patch["verdict"] == "applies"}
    return Label(sources=record["sources"], patches=patches)


def shortened(text: str) -> str:
    """With the first twelve digits of each commit or sha256."""
    return _HASH.sub(r"\1", text)
