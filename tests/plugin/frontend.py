"""vLLM's real server before an engine core that makes up its tokens. For official.py's environment only."""

import asyncio
from unittest.mock import AsyncMock, MagicMock, patch

import httpx
import numpy as np
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.outputs import LogprobsLists

from tests.plugin.inside import configure, parse


def complete(arguments, body):
    """The status and the reply."""
    return asyncio.run(_complete(parse(arguments), configure(arguments), body))


async def _complete(options, config, body):
    with patch.object(EngineCoreClient, "make_async_mp_client", return_value=_core()):
        engine = AsyncLLM(config, None, log_stats=False)
    app = build_app(options, ("generate",), config.model_config)
    await init_app_state(engine, app.state, options, ("generate",))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as client:
        response = await client.post("/v1/completions", json=body)
    return response.status_code, response.json()


def _core():
    outputs = asyncio.Queue()

    async def answer(request):
        count = request.sampling_params.max_tokens
        # Each row has the sampled token, then the likeliest.
        logprobs = LogprobsLists(np.full((count, 2), 7), np.full((count, 2), -1.0), np.ones(count, int))
        output = EngineCoreOutput(
            request.request_id, [7] * count, logprobs, finish_reason=FinishReason.LENGTH
        )
        await outputs.put(EngineCoreOutputs(outputs=[output]))

    core = AsyncMock(add_request_async=answer, get_output_async=outputs.get, shutdown=MagicMock())
    core.resources.engine_dead = False
    core.get_supported_tasks_async.return_value = ("generate",)
    return core
