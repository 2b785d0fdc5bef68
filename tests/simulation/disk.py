"""A disk that keeps only what was flushed when the power goes, and a /run that keeps nothing."""

import errno
import os
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class File:
    data: bytes
    version: int
    flushed: bool = False


class Storage:
    def __init__(self, host):
        self.host = host
        self.names = {}
        self.flushed_names = {}
        self.alarms = []  # of those who await a change
        self.locks = set()
        self.is_full = False
        self._writes = 0

    def new_file(self, data):
        self._writes += 1
        return File(data, int(self.host.wall_time() * 1e9) + self._writes)

    def put(self, name, data):
        """Changes a file from outside, at once and for good. None deletes it."""
        for names in (self.names, self.flushed_names):
            names.pop(name, None)
        if data is not None:
            file = self.new_file(data)
            file.flushed = True
            self.names[name] = self.flushed_names[name] = file
        self.ring()

    def ring(self):
        for alarm in self.alarms:
            self.host.world.loop.later(0.05, alarm)
        self.alarms.clear()

    def lose_power(self):
        random = self.host.world.random
        kept = {}
        for name in self.flushed_names | self.names:
            file = random.choice((self.flushed_names, self.names)).get(name)
            if not file or is_volatile(name):
                continue
            if not file.flushed:
                file.data = file.data[: random.randint(0, len(file.data))]
                file.flushed = True
            kept[name] = file
        self.names = kept
        self.flushed_names = dict(kept)
        self.locks = set()


def is_volatile(name):
    return name.startswith("/run/")


class Disk:
    """One process's way to the storage. A fault may strike before each step that writes."""

    def __init__(self, process):
        self._process = process
        self._storage = process.host.storage

    def read(self, path):
        file = self._storage.names.get(str(path))
        if not file:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        return file.data

    def create(self, path, data, mode, group):
        name = self._step(path)
        if self._storage.is_full and not is_volatile(name):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._storage.names[name] = self._storage.new_file(data)

    def flush(self, path):
        if is_volatile(str(path)):
            return
        self._process.sleep(self._process.world.random.uniform(0.001, 0.05))
        name, storage = self._step(path), self._storage
        if name in storage.names:
            storage.names[name].flushed = True
            return
        for entry in storage.flushed_names | storage.names:
            if entry.rpartition("/")[0] != name:
                continue
            if entry in storage.names:
                storage.flushed_names[entry] = storage.names[entry]
            else:
                del storage.flushed_names[entry]

    def rename(self, old, new):
        name = self._step(new)
        self._storage.names[name] = self._storage.names.pop(str(old))
        if not is_volatile(name):
            self._storage.ring()

    def remove(self, path):
        self._process.require_alive()
        self._storage.names.pop(str(path), None)

    def version(self, path):
        file = self._storage.names.get(str(path))
        return file and file.version

    def await_change(self, path, known, seconds):
        if self.version(path) == known:
            self._storage.alarms.clear()
            self._process.sleep(seconds, self._storage.alarms)

    def free_bytes(self, folder):
        return 0 if self._storage.is_full else 1 << 40

    @contextmanager
    def locked(self, path):
        locks = self._storage.locks
        while path in locks:
            self._process.sleep(0.01)
        locks.add(path)
        try:
            yield
        finally:
            locks.discard(path)

    def _step(self, path):
        name = str(path)
        self._process.step("run" if is_volatile(name) else "disk")
        return name
