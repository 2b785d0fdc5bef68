"""What a plan says of a release beside the one that serves. A folder of this machine stands for the node."""

import io
import zipfile
from types import SimpleNamespace

import pytest

from sparkfleet import sources
from sparkfleet.builds.recipe import Recipe
from sparkfleet.builds.runtime_wheel import pack_wheel, runtime
from sparkfleet.release import costs
from sparkfleet.release.plan import Change
from sparkfleet.site.lock import format_lock
from sparkfleet.site.stack import load_stack
from sparkfleet_runtime.node.builds import release_record, tools
from sparkfleet_runtime.node.layout import MARK, Layout
from tests.sources.tiny import pin_of, write_stack, write_wheel
from tests.spark.planning import Plan


class Site:
    def __init__(self, folder):
        self.folder = folder
        self.layout = Layout(folder / "node")
        self.current = None
        self.wheels = {}

    def stack(self, vllm="1.0", **others):
        """Only vllm is a source. The others are in the lock."""
        folder = self.folder / f"stack-{len(list(self.folder.iterdir()))}"
        folder.mkdir()
        for name, version in {"vllm": vllm, **others}.items():
            if (name, version) not in self.wheels:
                self.wheels[name, version] = write_wheel(self.folder / "wheels", name, version, {})
        path = write_stack(folder, [self.wheels["vllm", vllm]])
        locked = [self.wheels[pair] for pair in {"vllm": vllm, **others}.items()]
        path.with_suffix(".lock").write_text(format_lock(map(pin_of, locked)))
        return load_stack(path)

    def serve(self, stack, wheel=None):
        recipe = Recipe(stack)
        release = self.layout.release("0123456789ab")
        (release / "venv/bin").mkdir(parents=True)
        (release / "venv/bin/python").touch()
        (release / MARK).touch()
        (release / "requirements.lock").write_text(recipe.lock)
        release_record.write(release, recipe.record())
        with zipfile.ZipFile(io.BytesIO(wheel or runtime().wheel())) as archive:
            archive.extractall(release / "venv/lib/python3.11/site-packages")
        for pin in recipe.pins.values():
            (self.layout.package_cache / f"archive-v0/{pin.name}/{pin.name}-{pin.version}.dist-info").mkdir(
                parents=True
            )
        self.current = {"release": release.name}

    def plan(self, stack):
        def answer(node, function, *args):
            return function(self.layout, *args)

        return Plan(answer, size=2, stack=stack, root=self.layout.root).of(sources.release)


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = Site(tmp_path)
    monkeypatch.setenv("SPARKFLEET_CACHE", str(tmp_path / "cache"))
    # The folder stands for the index.
    (tmp_path / "empty").mkdir()
    monkeypatch.setenv("UV_DEFAULT_INDEX", (tmp_path / "empty").as_uri())
    monkeypatch.delenv("UV_FIND_LINKS", raising=False)
    monkeypatch.setattr("sparkfleet.builds.downloading.pip_settings", dict)
    monkeypatch.setattr(
        "sparkfleet.packages.locking._pip_sources", lambda: {"UV_FIND_LINKS": str(tmp_path / "wheels")}
    )
    monkeypatch.setattr(tools, "present_python", lambda layout, version: tmp_path)
    monkeypatch.setattr(
        "sparkfleet.sources.role.Observed", lambda cluster: SimpleNamespace(state={"current": site.current})
    )
    return site


def news(planned):
    return [summary for summary in planned.changes() if not summary.startswith(("build release", "download"))]


def test_a_bump_names_the_versions_that_move_and_downloads_only_those(site):
    site.serve(site.stack(torch="2.10", numpy="2.0", gone="1.0"))
    planned = site.plan(site.stack(vllm="2.0", torch="2.11", numpy="2.0", added="3.0"))
    assert news(planned) == [
        "vllm 1.0 -> 2.0",
        "locked packages: add added 3.0, torch 2.10 -> 2.11, remove gone 1.0",
    ]
    assert planned.changes()[0].startswith("download added 3.0, torch 2.11, vllm 2.0 (")
    new = [("added", "3.0"), ("torch", "2.11"), ("vllm", "2.0")]
    total = costs.total(planned.items(Change))
    assert total.download_bytes == 2 * sum(site.wheels[pair].stat().st_size for pair in new)
    assert total.unknown_downloads == []


def test_a_size_that_the_index_does_not_tell_is_not_made_up(site):
    site.serve(site.stack())
    stack = site.stack(unlisted="7.0")
    site.wheels["unlisted", "7.0"].unlink()
    planned = site.plan(stack)
    assert planned.changes()[0] == "download unlisted 7.0"
    assert costs.sentence(costs.total(planned.items(Change))).startswith("Cost: a download of unknown size;")


@pytest.mark.parametrize(
    ("stem", "said"),
    [
        ("sparkfleet_runtime-0.0.1", "sparkfleet's plugin and kernels 0.0.1 -> "),
        (runtime().stem, "sparkfleet's plugin and kernels have changed, in errors.py"),
    ],
)
def test_a_release_is_built_again_for_another_runtime(site, stem, said):
    files = {path.replace(runtime().stem, stem): content for path, content in runtime().files.items()}
    site.serve(site.stack(), pack_wheel(stem, files | {"sparkfleet_runtime/errors.py": b"# Older.\n"}))
    (line,) = news(site.plan(site.stack()))
    assert line.startswith(said)


def test_a_build_with_no_other_reason_is_put_down_to_the_stacks_settings(site):
    site.serve(site.stack())
    (line,) = news(site.plan(site.stack()))
    assert line.startswith("no version or patch differs from what serves")
