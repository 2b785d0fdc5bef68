"""Stands for the engine's API: one token for each byte, two drafts a step, and a key on every route."""

import json
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "correct horse battery"
OPENING, CLOSING = "<user>", "<assistant>"


class Endpoint(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.completions = []  # the bodies
        self.counters = Counter()
        self.fault = None  # "refuse" or "break off"
        self.lock = threading.Lock()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        if self._admits():
            with self.server.lock:
                counters = dict(self.server.counters)
            self._reply("".join(f'vllm:{name}_total{{engine="0"}} {n}.0\n' for name, n in counters.items()))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self._admits():
            return
        if self.path == "/tokenize":
            text = body.get("prompt") or f"{OPENING}{body['messages'][0]['content']}{CLOSING}"
            self._reply(json.dumps({"tokens": list(text.encode())}))
        elif self.server.fault == "refuse":
            self.send_error(503)
        else:
            self._complete(body)

    def _complete(self, body):
        prompt, tokens = len(body["prompt"]), body["max_tokens"]
        with self.server.lock:
            self.server.completions.append(body)
            self.server.counters.update(
                request_success=1,
                prompt_tokens=prompt,
                generation_tokens=tokens,
                spec_decode_num_drafts=tokens // 2,
                spec_decode_num_draft_tokens=tokens,
                spec_decode_num_accepted_tokens=tokens // 2,
            )
        events = [{"choices": [{"text": "ab"}]}] * (tokens // 2)
        if self.server.fault != "break off":
            events.append({"usage": {"prompt_tokens": prompt, "completion_tokens": tokens}})
        self._reply("".join(f"data: {json.dumps(event)}\n\n" for event in events))

    def _admits(self):
        if self.headers["Authorization"] != f"Bearer {KEY}":
            self.send_error(401)
            return False
        return True

    def _reply(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())


@contextmanager
def serving():
    with Endpoint() as endpoint:
        threading.Thread(target=endpoint.serve_forever, args=(0.01,), daemon=True).start()
        yield endpoint
        endpoint.shutdown()
