"""A stand-in for `vllm serve` that starts at once. test_real_engine.py runs the real one.

It fails as vLLM does: every step needs all ranks, a lost rank makes requests hang while /health stays 200,
and no rank can rejoin. STANDIN_FAULT is `crash` (the last rank dies at once), `hang` or `wrong`.
STANDIN_FLAWS holds words: `nan-int8` spoils padded batches in 8 bits, and `idle-drafter` never drafts.
In 8 bits one logprob of one prompt moves far, as when rounding sends a token to another expert.
STANDIN_NOISE is how far a batch moves every logprob.
"""

import argparse
import asyncio
import json
import os
import ssl
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

FAULT = os.environ.get("STANDIN_FAULT")
FLAWS = os.environ.get("STANDIN_FLAWS", "").split()
NOISE = float(os.environ.get("STANDIN_NOISE", 0))
STEP_SECONDS = 0.01
INSTANT_TOKENS = 64  # Up to here a request takes no time, so that no start waits for its proof.
FLAGS = []  # fleet.py puts the real vLLM's here


class Engine:
    def __init__(self, options):
        self.options, self.workers, self.steps = options, [], 0
        self.identity = f"{version('vllm')} {Path(options.model_tag).name} {FAULT}"
        self.drafts = 2 if options.speculative_config and "idle-drafter" not in FLAWS else 0
        self.stepping = asyncio.Lock()

    async def follow(self):
        listener = await asyncio.start_server(lambda _, writer: writer.write(b"rank\n"), "0.0.0.0", 0)
        async with listener:
            while True:
                try:
                    reader, writer = await asyncio.open_connection(
                        self.options.master_addr, self.options.master_port
                    )
                    break
                except OSError:
                    await asyncio.sleep(0.05)
            writer.write(self.identity.encode() + b"\n")
            while await reader.readline():
                writer.write(b"done\n")
            await asyncio.Future()

    async def lead(self):
        async def welcome(reader, writer):
            if identity := (await reader.readline()).decode().strip():
                if identity != self.identity:
                    Path.home().joinpath("mixed").write_text(f"{identity} met {self.identity}")
                self.workers.append((reader, writer))

        await asyncio.start_server(welcome, "0.0.0.0", self.options.master_port)
        while len(self.workers) < self.options.nnodes - 1:
            await asyncio.sleep(0.02)
        module, _, name = self.options.middleware.rpartition(".")
        self.app = getattr(import_module(module), name)(self.route)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) if self.options.ssl_certfile else None
        if context:
            context.load_cert_chain(self.options.ssl_certfile, self.options.ssl_keyfile)
        await asyncio.start_server(self.http, self.options.host, self.options.port, ssl=context)
        if self.options.enable_ssl_refresh:
            await self.refresh(context)
        await asyncio.Future()

    async def refresh(self, context):
        """Unless it is told to poll, vLLM loses sight of a file that has been replaced once."""
        path = Path(self.options.ssl_certfile)
        while True:
            known = path.stat().st_mtime_ns
            while path.stat().st_mtime_ns == known:
                await asyncio.sleep(0.1)
            context.load_cert_chain(self.options.ssl_certfile, self.options.ssl_keyfile)
            if not os.environ.get("WATCHFILES_FORCE_POLLING"):
                return

    async def step(self, seconds):
        async with self.stepping:
            await asyncio.sleep(seconds)
            for reader, writer in self.workers:
                writer.write(b"step\n")
                if FAULT == "hang" or not await reader.readline():
                    await asyncio.Future()
            self.steps += 1

    async def http(self, reader, writer):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).strip().split(b"\r\n")
        headers = {name.lower(): value for name, value in (line.split(b": ", 1) for line in lines)}
        body = await reader.readexactly(int(headers.get(b"content-length", 0)))
        method, path, _ = first.decode().split()

        async def receive():
            return {"body": body}

        async def send(message):
            writer.write(
                b"HTTP/1.0 %d .\r\n\r\n" % message["status"] if "status" in message else message["body"]
            )

        await self.app(
            {"type": "http", "method": method, "path": path, "headers": headers.items()}, receive, send
        )
        writer.close()

    async def route(self, scope, receive, send):
        async def write(text):
            await send({"body": text.encode()})

        await send({"status": 200})
        if scope["path"] == "/metrics":
            await write(f"vllm:generation_tokens_total {self.steps}\n")
            if self.options.speculative_config:
                await write(
                    f'vllm:spec_decode_num_draft_tokens_total{{engine="0"}} {self.steps * self.drafts}\n'
                )
        elif scope["method"] == "GET":
            await write(json.dumps({"data": [{"max_model_len": 64}]}))
        else:
            await self.complete(json.loads((await receive())["body"]), write)

    async def complete(self, request, write):
        count, prompt = request["max_tokens"], request.get("prompt", "")
        prompts = prompt if isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt]
        batch = len(prompts)
        best = -3.0 if FAULT == "wrong" else -0.2
        eight_bits = (self.options.quantization or "").endswith("int8")
        if eight_bits and "nan-int8" in FLAWS and batch == 3:
            best = float("nan")
        if batch > 1:
            best -= NOISE
        choices = []
        for text in prompts:
            chosen = [best] * count
            if eight_bits and str(text).startswith("def "):
                chosen[0] -= 0.9
            logprobs = {
                "token_logprobs": chosen,
                "top_logprobs": [{"token_id:1": logprob, "token_id:2": -4.0} for logprob in chosen],
            }
            choices.append({"text": version("vllm"), "logprobs": logprobs})
        reply = {"choices": choices}
        # One at a time, so that a probe waits behind a long request.
        async with BATCH:
            done = 0
            while done < count:
                await self.step(STEP_SECONDS if count > INSTANT_TOKENS else 0)
                done = min(count, done + 1 + self.drafts) if done else 1
                reply["usage"] = {"completion_tokens": done * batch}
                if request.get("stream"):
                    await write(f"data: {json.dumps(reply)}\n\n")
        if not request.get("stream"):
            await write(json.dumps(reply))


BATCH = asyncio.Lock()


def serve(options):
    if FAULT == "crash" and options.node_rank == options.nnodes - 1:
        sys.exit("RuntimeError: the stand-in was told to crash")
    engine = Engine(options)
    asyncio.run(engine.follow() if options.node_rank else engine.lead())


def main():
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("command")
    parser.add_argument("model_tag")
    for count, *names in FLAGS:
        if count == "0":
            parser.add_argument(*names, action="store_true")
        else:
            kind = int if names[0] in ("--nnodes", "--node-rank", "--master-port", "--port") else str
            parser.add_argument(*names, nargs=None if count == "1" else count, type=kind)
    parser.set_defaults(dispatch_function=serve)
    options = parser.parse_args()
    options.dispatch_function(options)
