"""Rank 0 of the whole GLM-5.3-Flash, alone in this process, under vLLM's engine, model runner and graphs.

The weights are random, the experts K4, and the routing even. The other three ranks do not exist: a sum over
the ranks is this rank's part.
"""

import copy
import json
import os
import random
import tempfile
from functools import cache, partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.distributed import parallel_state
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from sparkfleet.models import assumed
from sparkfleet_runtime.experts.samples import random_experts
from sparkfleet_runtime.plugin import method
from sparkfleet_runtime.plugin.launch import DUMMY_ARGUMENTS, DUMMY_MTP_EXPERTS
from tests.gpu import launches

RANKS, LAYERS, EXPERTS, TOP_K = 4, 45, 288, 8
ACCEPTANCE = 0.72
_OWN_TOKENS = 154880 // RANKS  # Only these have an embedding here.
# Layers take turns at these, which saves 35 GB. Each is far larger than any GPU's cache.
_SETS_OF_EXPERTS = 3


def configure(launch, mtp_experts="bf16", more_arguments=()):
    """`launch` is "default", or "plain" for neither drafting nor 8 bits."""
    os.environ.update(launches.variables())
    os.environ.update(
        VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1", SPARKFLEET_BACKEND="fused"
    )
    fast = launch == "default"
    words = launches.arguments(eight_bits=fast, drafting=fast, loading=DUMMY_ARGUMENTS)
    words += launches.as_on_a_spark()
    words += ["--model", _model_folder(mtp_experts), "--tensor-parallel-size", str(RANKS)]
    words += ["--gpu-memory-utilization", "0.05", "--kv-cache-memory-bytes", "4G", *more_arguments]
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    # The rest is the API server's.
    known, _ = parser.parse_known_args(words)
    arguments = EngineArgs.from_cli_args(known)
    arguments.reasoning_parser = ""  # It would need a tokenizer.
    arguments.distributed_executor_backend = _Executor
    if drafting := arguments.speculative_config:
        drafts = range(1, drafting["num_speculative_tokens"] + 1)
        drafting["rejection_sample_method"] = "synthetic"
        drafting["synthetic_acceptance_rates"] = [ACCEPTANCE**draft for draft in drafts]
    return arguments.create_engine_config()


def _model_folder(mtp_experts):
    config = copy.deepcopy(assumed("cuda").small.config)
    config["text_config"] |= {"num_hidden_layers": LAYERS, "num_nextn_predict_layers": 1}
    config[DUMMY_MTP_EXPERTS] = mtp_experts
    folder = tempfile.mkdtemp(dir=Path.cwd())
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


class LoneRank:
    def __init__(self, config):
        leave_out_peers()
        method.random_experts = _shared_experts
        self.engine = LLMEngine(config, _Executor, log_stats=False)
        core = self.engine.engine_core.engine_core
        self.scheduler = core.scheduler
        self.model = core.model_executor.model
        self.drafter = core.model_executor.drafter
        self.routings = core.model_executor.routings
        self.rows = []  # of each step so far
        self.generated = {}  # the number of tokens, by request
        self.scheduler.schedule = partial(self._schedule, self.scheduler.schedule)

    def ask(self, seed, prompt_tokens, new_tokens):
        prompt = random.Random(seed).choices(range(_OWN_TOKENS), k=prompt_tokens)
        sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        name = f"request-{random.getrandbits(32)}"
        self.engine.add_request(name, {"prompt_token_ids": prompt}, sampling)
        return name

    def step(self):
        for output in self.engine.step():
            self.generated[output.request_id] = len(output.outputs[0].token_ids)

    def start_decoding(self, batch, context):
        """Returns once `batch` requests, and no others, are past their prompts."""
        self.engine.abort_request(list(self.generated))
        while self.engine.has_unfinished_requests():
            self.step()
        self.generated.clear()
        for seed in range(batch):
            self.ask(seed, context, 100_000)
        while len(self.generated) < batch:
            self.step()
        for _ in range(8):
            self.step()

    def reroute(self):
        for routing in self.routings:
            routing.copy_(_even_routing(len(routing)))

    def _schedule(self, schedule, *arguments, **options):
        step = schedule(*arguments, **options)
        if step.total_num_scheduled_tokens:
            self.rows.append(step.total_num_scheduled_tokens)
        return step


class _Executor(UniProcExecutor):
    """Takes over the routing, between loading the model and capturing its graphs."""

    def _init_executor(self):
        super()._init_executor()
        runner = self.driver_worker.model_runner
        self.model = runner.get_model()
        self.drafter = runner.speculator.model if self.vllm_config.speculative_config else torch.nn.Module()
        self.routings = []
        for layer in (*routed_layers(self.model), *routed_layers(self.drafter)):
            routing = _even_routing(self.vllm_config.scheduler_config.max_num_batched_tokens)
            layer.experts = partial(_routed_by, routing, layer.experts)
            self.routings.append(routing)


def routed_layers(model):
    methods = [getattr(module, "quant_method", None) for module in model.modules()]
    return list(dict.fromkeys(found for found in methods if isinstance(found, method.RoutedMethod)))


def _even_routing(rows):
    """The router still runs. A random one sends tokens to like experts, which would flatter every figure."""
    return torch.rand(rows, EXPERTS, device="cuda").topk(TOP_K).indices.int()


def _routed_by(routing, experts, states, ids, weights):
    return experts(states, routing[: len(ids)], weights)


def _shared_experts(hidden, width, k, device, seed):
    return _experts(hidden, width, (4,) * len(k), device, seed // RANKS % _SETS_OF_EXPERTS)


_experts = cache(random_experts)


def leave_out_peers():
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    new_group = dist.new_group
    dist.new_group = lambda ranks=None, *_, **__: new_group(ranks, backend="fake")

    group = parallel_state.GroupCoordinator
    join = group.__init__

    def join_without_a_communicator(self, group_ranks, local_rank, torch_distributed_backend, *_, **options):
        join(
            self, group_ranks, local_rank, torch_distributed_backend, False, group_name=options["group_name"]
        )

    def gather_logits(self, logits, dim=-1):
        """The other ranks' tokens never win."""
        others = (self.world_size - 1) * logits.shape[-1]
        return torch.nn.functional.pad(logits, (0, others), value=-1e4)

    def same_node(process_group, source_rank=0):
        return [rank == source_rank for rank in range(dist.get_world_size(process_group))]

    group.__init__ = join_without_a_communicator
    group.all_reduce = lambda self, part: part
    group.all_gather = gather_logits
    parallel_state.in_the_same_node_as = same_node
