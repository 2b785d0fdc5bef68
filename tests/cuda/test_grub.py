from unittest.mock import Mock

import pytest

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.cuda import grub

MENU = """\
if [ "${{next_entry}}" ] ; then
   set default="${{next_entry}}"
else
   set default="{default}"
fi
set linux_gfx_mode=keep
menuentry 'Ubuntu' --class gnu-linux {{
\tlinux\t/boot/vmlinuz-7.0.0-1025-nvidia root=UUID=1 ro  kho=off $vt_handoff
}}
submenu 'Advanced options for Ubuntu' {{
\t\tlinux\t/boot/vmlinuz-7.0.0-1019-nvidia root=UUID=1 ro quiet
}}
"""


@pytest.mark.parametrize(("default", "is_default"), [("0", True), ("1>2", False), ("${saved_entry}", False)])
def test_the_first_entry_is_read_from_the_menu(tmp_path, monkeypatch, default, is_default):
    monkeypatch.setattr(grub, "MENU", tmp_path / "grub.cfg")
    assert grub.first_entry() is None
    grub.MENU.write_text(MENU.format(default=default))
    flags = ["root=UUID=1", "ro", "kho=off", "$vt_handoff"]
    assert grub.first_entry() == {"kernel": "7.0.0-1025-nvidia", "flags": flags, "is_default": is_default}


def test_a_failed_update_leaves_the_earlier_flags(tmp_path, monkeypatch):
    monkeypatch.setattr(grub, "run", Mock(side_effect=SparkfleetError("update-grub failed")))
    drop_in = tmp_path / "zz.cfg"
    drop_in.write_text("earlier")
    with pytest.raises(SparkfleetError):
        grub.update(drop_in, "later")
    assert drop_in.read_text() == "earlier"
