"""Which folders may be `sparkfleet_root`."""

import os

import pytest

from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.system import root

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give folders away")
LOGIN, STRANGER = 54321, 54322


@pytest.fixture
def layout(tmp_path, monkeypatch):
    monkeypatch.setenv("SUDO_UID", str(LOGIN))
    (tmp_path / "data/root").mkdir(parents=True)
    return Layout(tmp_path / "data/root")


@pytest.mark.parametrize(
    ("part", "owner", "group", "mode", "fault"),
    [
        (".", 0, 0, 0o755, None),
        (".", 0, 0, 0o775, None),
        (".", 0, STRANGER, 0o775, f"The group {STRANGER} can write"),
        (".", 0, 0, 0o1777, "Every user can write"),
        (".", LOGIN, 0, 0o755, f"The user {LOGIN} can write"),
        ("..", LOGIN, 0, 0o755, None),
        ("..", STRANGER, 0, 0o755, "could replace"),
        ("..", 0, 0, 0o777, "could replace"),
        ("..", 0, 0, 0o1777, None),
    ],
)
def test_no_other_user_may_write_it_or_replace_it(layout, part, owner, group, mode, fault):
    os.chown(layout.root / part, owner, group)
    (layout.root / part).chmod(mode)
    found = root.faults(layout)
    assert [fault in text for text in found] == [True] if fault else found == []


def test_a_new_root_in_a_folder_open_to_all_is_refused(layout):
    layout.root.chmod(0o1777)
    (fault,) = root.faults(Layout(layout.root / "new"))
    assert "Every user can write" in fault


def test_a_link_is_judged_by_where_it_leads(layout, tmp_path):
    (tmp_path / "link").symlink_to(layout.root)
    assert root.faults(Layout(tmp_path / "link")) == []
    os.chown(layout.root.parent, STRANGER, 0)
    (fault,) = root.faults(Layout(tmp_path / "link"))
    assert f"can write {layout.root.parent}" in fault


@pytest.mark.parametrize("name", ["cache/mine", "secrets/mine", "artifacts/model/config.json", "state.json"])
def test_what_bears_one_of_our_names_is_not_taken_over(layout, name):
    (layout.root / name).parent.mkdir(parents=True, exist_ok=True)
    (layout.root / name).touch()
    (fault,) = root.faults(layout)
    assert f"holds {name.partition('/')[0]}, which sparkfleet did not make" in fault


def test_other_names_and_a_mounted_empty_disk_are_no_obstacle(layout):
    (layout.root / "models/mine").mkdir(parents=True)
    (layout.root / "artifacts/lost+found").mkdir(parents=True)
    assert root.faults(layout) == []


def test_our_own_root_is_refused_once_a_part_is_open_or_leads_elsewhere(layout, tmp_path):
    root.claim(layout)
    layout.release("0" * 12).mkdir(parents=True)
    assert root.faults(layout) == []
    layout.cache.symlink_to(tmp_path)
    assert "holds cache" in root.faults(layout)[0]
    (layout.root / "releases").chmod(0o777)
    assert f"Every user can write {layout.root / 'releases'}" in root.faults(layout)[0]
