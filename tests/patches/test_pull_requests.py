"""`sparkfleet patch add`, against a forge of the test's own on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.patches.labs import ENGINE, FAST, HEAD, WAIT, entry
from tests.patches.support import diff, make_tree, snapshot

pytestmark = pytest.mark.slow

POLL = diff("vllm/wait.py", WAIT, FAST)
PULL = "/vllm-project/vllm/pull/7"


class Forge(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path not in self.server.pages:
            self.send_error(404)
            return
        body = self.server.pages[self.path].encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body) + self.server.lost))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def forge(lab, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    lab.carry({})
    with HTTPServer(("127.0.0.1", 0), Forge) as server:
        server.pages, server.lost = {f"{PULL}.diff": POLL}, 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("ending", ["", ".diff", "/files?token=hush#diff-1"])
def test_a_pull_request_is_kept_and_no_later_push_changes_it(lab, forge, ending):
    lab.run("patch", "add", forge.url + PULL + ending)
    assert lab.stack.read_text() == HEAD + ENGINE + entry("patches/vllm-pr-7.diff")
    assert (lab.stacks / "patches/vllm-pr-7.diff").read_text().startswith(f"From {forge.url}{PULL}, as it")
    forge.pages[f"{PULL}.diff"] = POLL.replace("0.01", "9")
    assert "already, as patches/vllm-pr-7.diff" in lab.run("patch", "add", forge.url + PULL, status=2)
    assert lab.deployed() == {"vllm/wait.py": FAST}


@pytest.mark.parametrize(
    ("page", "served", "name"),
    [
        ("/a/vllm/commit/0123abc", "/a/vllm/commit/0123abc.diff", "commit-0123abc"),
        ("/a/b/fork/-/merge_requests/3/diffs", "/a/b/fork/-/merge_requests/3.diff", "pr-3"),
        ("/mods/Fix.patch", "/mods/Fix.patch", "fix"),
    ],
)
def test_other_pages(lab, forge, page, served, name):
    forge.pages[served] = POLL
    lab.run("patch", "add", forge.url + page, "--source", "vllm")
    assert (lab.listed(), lab.deployed()) == ([f"patches/vllm-{name}.diff"], {"vllm/wait.py": FAST})


def test_what_cannot_be_added_leaves_the_lab_as_it_was(lab, forge):
    before = snapshot(lab.folder)
    url = forge.url + PULL
    forge.pages |= {
        f"{PULL}1.diff": "<html>Sign in</html>",
        f"{PULL}2.diff": diff("vllm/wait.py", FAST, WAIT),
    }
    assert "404" in lab.run("patch", "add", f"{url}0", status=1)
    assert "not a whole unified diff" in lab.run("patch", "add", f"{url}1", status=2)
    assert "has its change already" in lab.run("patch", "add", f"{url}2")
    assert "--source vllm" in lab.run("patch", "add", url.replace("/vllm/", "/flashinfer/"), status=2)
    assert "not the page of a change" in lab.run("patch", "add", url.replace("pull", "issues"), status=2)
    assert "listed by its path" in lab.run("patch", "add", "fix.diff", status=2)
    assert "hush" not in lab.run("patch", "add", url.replace("//", "//me:hush@"), status=2)
    forge.lost = 100
    assert "Cannot get" in lab.run("patch", "add", url, status=1)
    assert snapshot(lab.folder) == before


def test_one_that_conflicts_is_merged_into_a_new_file(lab, forge):
    forge.pages[f"{PULL}.diff"] = diff("vllm/wait.py", WAIT.replace("1.0", "5.0"), FAST)
    assert "add --to-merge" in lab.run("patch", "add", forge.url + PULL, status=1)
    assert lab.listed() == []
    lab.run("patch", "add", forge.url + PULL, "--to-merge")
    kept = (lab.stacks / "patches/vllm-pr-7.diff").read_text()
    lab.run("patch", "edit", "vllm", status=1)
    make_tree(lab.tree, {"vllm/wait.py": FAST})
    lab.run("patch", "save")
    assert (lab.stacks / "patches/vllm-pr-7.diff").read_text() == kept
    assert (lab.stacks / "patches/vllm-pr-7-1.0.diff").read_text().startswith("Adapted from http")
    assert lab.deployed() == {"vllm/wait.py": FAST}
