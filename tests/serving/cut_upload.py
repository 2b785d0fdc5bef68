"""A deploy that pulls a node's cable, then sends it more than a socket's buffer holds."""

import os

from sparkfleet.release.apply import apply
from sparkfleet.release.plan import Change, role
from sparkfleet.remote import channel
from sparkfleet_runtime.node import files
from tests.sandbox.lab import Lab


def upload(node):
    channel.SILENT_SECONDS = 4
    Lab(os.environ["SPARKFLEET_SANDBOX"]).cut(node.name)
    node.call(files.put_chunk, "/tmp/upload", 0, os.urandom(files.CHUNK))


@role("Upload")
def uploading(run):
    node = run.nodes[-1]
    yield Change([node], "upload", lambda: upload(node))


apply(uploading)
