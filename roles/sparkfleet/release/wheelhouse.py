"""A folder of every wheel that a stack needs, for nodes with no route to an index."""

import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sparkfleet.release.index import UV, Origin, Platform, cached_wheel, download, sha256, wheel
from sparkfleet.site.lock import Pin, load_lock
from sparkfleet.site.stack import Stack

_DOWNLOADS = 4


def fill(
    stack: Stack, folder: Path, *, verify: bool = False, say: Callable[[str], object] = lambda text: None
) -> list[Path]:
    """Add the locked wheels and uv's own to `folder`. Those already there are read only with `verify`."""
    pins, platform = [*load_lock(stack).values(), UV], Platform.of(stack)
    folder.mkdir(parents=True, exist_ok=True)
    present = platform.offered(folder.glob("*.whl"))
    files = {pin: present.get(pin.key) for pin in pins}
    for pin, found in files.items():
        if verify and found and sha256(found) not in pin.hashes:
            say(f"{found.name} does not have a locked hash: replacing it")
            files[pin] = None
            # The two may be one file.
            if (cached := cached_wheel(pin, platform)) and sha256(cached) not in pin.hashes:
                cached.unlink()
    missing = [pin for pin, found in files.items() if not found and not cached_wheel(pin, platform)]
    if missing:
        say(f"Downloading {len(missing)} wheels for {platform}")
        _download_all(missing, platform)
    return [found or _place(wheel(pin, platform), folder) for pin, found in files.items()]


def _download_all(pins: list[Pin], platform: Platform) -> None:
    # PyTorch's CPU builds may have to come from its own index. A name can be wanted at two versions: uv's.
    alone = [pin for pin in pins if pin.version.endswith("+cpu") or pin is UV]
    rest = [pin for pin in pins if pin not in alone]
    batches = [rest[start::_DOWNLOADS] for start in range(_DOWNLOADS)] + [[pin] for pin in alone]
    with ThreadPoolExecutor(_DOWNLOADS) as pool:
        list(pool.map(lambda batch: download(batch, platform, Origin()), filter(None, batches)))


def _place(file: Path, folder: Path) -> Path:
    partial = folder / f".{file.name}.{os.getpid()}"
    try:
        try:
            os.link(file, partial)
        except OSError:
            shutil.copyfile(file, partial)
        partial.chmod(0o644)
        return partial.replace(folder / file.name)
    finally:
        partial.unlink(missing_ok=True)
