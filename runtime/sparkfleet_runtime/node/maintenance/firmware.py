"""Firmware, through fwupd."""

import json
from typing import TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.cuda import setup
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.process import MISSING, run
from sparkfleet_runtime.node.system import apt

_WELL = (0, 2)  # The second is fwupdmgr's status for nothing to do.
# Each of these checks would ask a question. With --assume-yes the first would upload a report.
_NO_QUESTIONS = ("--no-unreported-check", "--no-metadata-check")
_SECONDS = 180


class Device(TypedDict):
    id: str
    name: str
    old: str
    new: str
    download_bytes: int
    needs_reboot: bool
    needs_shutdown: bool


class Offer(TypedDict):
    devices: list[Device]
    trouble: str  # what fwupdmgr says if that list may be incomplete


def survey(layout: Layout, refresh: bool) -> Offer:
    """A host without fwupd has no firmware that we can update."""
    trouble = ""
    if refresh:
        done = run(["fwupdmgr", "refresh", "--force", *_NO_QUESTIONS], timeout=_SECONDS, check=False)
        if done.returncode not in _WELL:
            trouble = done.stderr or done.stdout or "refresh failed"
    done = run(["fwupdmgr", "get-updates", "--json", *_NO_QUESTIONS], timeout=_SECONDS, check=False)
    if done.returncode == MISSING:
        return Offer(devices=[], trouble="")
    devices = []
    if done.returncode not in _WELL:
        trouble = done.stderr or done.stdout or "get-updates failed"
    elif not done.returncode:
        try:
            devices = parse(done.stdout)
        except (ValueError, LookupError, TypeError, AttributeError):
            trouble = f"get-updates --json gave no list of devices:\n{done.stdout}"
    return Offer(devices=devices, trouble=apt.quoted(trouble))


def parse(listing: str) -> list[Device]:
    devices = []
    for device in json.loads(listing)["Devices"]:
        if not device.get("Releases"):
            continue
        newest = device["Releases"][0]
        flags = device.get("Flags", [])
        found = Device(
            id=device["DeviceId"],
            name=device.get("Name") or device["DeviceId"],
            old=device.get("Version", "unknown"),
            new=newest["Version"],
            download_bytes=newest.get("Size", 0),
            needs_reboot="needs-reboot" in flags,
            needs_shutdown="needs-shutdown" in flags,
        )
        devices.append(found)
    return devices


def install(device: Device) -> None:
    """Without --no-reboot-check, fwupdmgr would reboot the host by itself."""
    command = ["fwupdmgr", "update", device["id"], "--assume-yes", "--no-reboot-check", *_NO_QUESTIONS]
    done = run(command, timeout=None, check=False)
    if done.returncode not in _WELL:
        said = apt.quoted(done.stderr or done.stdout)
        raise SparkfleetError(f"fwupdmgr could not update {device['name']} to {device['new']}.{said}")
    if device["needs_reboot"]:
        files.write(setup.REBOOT_MARK, "the new firmware")
