"""vLLM's own GLM-5.3-Flash, loaded by four processes. Only official.py's environment can import this.

Everything is vLLM's but the attention kernels, which a CPU lacks, so attention loads and cannot run.
"""

import gc
import hashlib
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import active_children, get_context
from unittest.mock import MagicMock, patch

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_model_parallel,
    get_pp_group,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.distributed.parallel_state import single_pp_stage
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.attention import attention, mla_attention
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models.utils import _model_to_pp_missing_layer_names
from vllm.models.glm5next.common.model import Glm5NextDecoderLayer, Glm5NextMoE

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.plugin import loader
from sparkfleet_runtime.plugin.int8.packing import Packed, widen
from tests.plugin.inside import configure

RANKS = 4


def load_all(launches, states, run_whole):
    """For each named command line, what each rank reports. Those in `run_whole` also run all their layers."""
    configs = {name: configure(arguments) for name, arguments in launches.items()}
    # vLLM collects garbage after each load, and would walk all that it has imported each time.
    gc.freeze()
    # Forked, so that the imports are paid for once.
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(RANKS, get_context("fork")) as pool:
        store = f"file://{folder}/store"
        ranks = [pool.submit(_rank, rank, store, configs, states, run_whole) for rank in range(RANKS)]
        _wait_for(ranks)
    return {name: [rank.result()[name] for rank in ranks] for name in launches}


def _wait_for(ranks):
    """The peers of a rank that has failed would wait for it for half an hour."""
    for rank in as_completed(ranks):
        if error := rank.exception():
            for process in active_children():
                process.kill()
            raise error


def _rank(rank, rendezvous, configs, states, run_whole):
    os.environ["VLLM_DIST_IDENT"] = rendezvous
    with set_current_vllm_config(next(iter(configs.values()))):
        init_distributed_environment(RANKS, rank, rendezvous, rank, "gloo")
    reports, groups = {}, None
    for name, config in configs.items():
        sizes = (config.parallel_config.tensor_parallel_size, config.parallel_config.pipeline_parallel_size)
        if sizes != groups:
            # To close a group would break the last all-reduce of a slower peer.
            torch.distributed.barrier()
            with set_current_vllm_config(config):
                destroy_model_parallel()
                initialize_model_parallel(*sizes)
            groups = sizes
        reports[name] = _report(config, torch.tensor(states), name in run_whole)
        # What is left now is the reports and more imports, which later loads need not walk either.
        gc.collect()
        gc.freeze()
    return reports


@torch.no_grad()
def _report(config, states, run_whole):
    config.compilation_config.custom_ops = ["none"]
    # vLLM notes a stage's missing layers by the model's id, which an earlier model may have had.
    _model_to_pp_missing_layer_names.clear()
    with (
        set_current_vllm_config(config),
        patch.object(mla_attention, "get_attn_backend", return_value=_no_kernels()),
        patch.object(mla_attention, "get_mla_prefill_backend"),
        patch.object(attention, "get_attn_backend", return_value=_no_kernels()),
        patch.object(UnquantizedFusedMoEMethod, "process_weights_after_loading"),
        patch.object(utils, "dispatch_cpu_unquantized_gemm", _plain_gemm),
        patch.object(torch.accelerator, "empty_cache"),
        patch.object(loader, "safe_open", wraps=loader.safe_open) as opened,
    ):
        try:
            model = get_model(vllm_config=config)
            drafter = _load_drafter(config)
        except SparkfleetError as error:
            return {"error": str(error)}
        layers = [module for module in model.modules() if isinstance(module, Glm5NextMoE)]
        with set_forward_context(None, config):
            outputs = [layer(states.to(config.model_config.dtype, copy=True)) for layer in layers]
            final_states = _through_the_stages(model, states) if run_whole else None
    return {
        "outputs": [output.tolist() for output in outputs],
        "final states": final_states,
        "shards": [str(call.args[0]) for call in opened.call_args_list],
        "parameters": {name: _digest(parameter) for name, parameter in model.named_parameters()},
        "int8": _int8_layers(model),
        "head": get_pp_group().is_last_rank and _head(model, states.to(config.model_config.dtype)),
        "drafter": drafter and _drafters_report(drafter, states),
    }


def _through_the_stages(model, states):
    """As vLLM's runner passes a batch on. Attention gives back its input here."""
    for layer in model.modules():
        if isinstance(layer, Glm5NextDecoderLayer):
            layer.self_attn.forward = lambda hidden_states, positions: hidden_states
            layer.hc_pre, layer.hc_post = _mhc_pre, _mhc_post
            layer.hc_fused_post_pre = _mhc_post_pre
    group, received = get_pp_group(), None
    if not group.is_first_rank:
        received = model.make_empty_intermediate_tensors(len(states), states.dtype, states.device)
        for buffer in received.tensors.values():
            torch.distributed.recv(buffer, group.prev_rank)
    output = model(None, torch.arange(len(states)), received, states.clone())
    if group.is_last_rank:
        return output.tolist()
    for tensor in output.tensors.values():
        torch.distributed.send(tensor.contiguous(), group.next_rank)
    return None


def _mhc_pre(streams, weights, *_, **__):
    """Stands in for mHC, whose CPU kernels take only bfloat16. It mixes the streams too, more simply."""
    count = streams.shape[1]
    mixes = streams.flatten(1) @ weights.T
    post, comb = mixes[:, :count].sigmoid(), mixes[:, -count * count :].view(-1, count, count).softmax(-1)
    return post, comb, torch.nn.functional.rms_norm(streams.mean(1), streams.shape[-1:])


def _mhc_post(output, streams, post, comb):
    return comb @ streams + post[..., None] * output[:, None]


def _mhc_post_pre(output, streams, post, comb, weights, *_, **__):
    streams = _mhc_post(output, streams, post, comb)
    return streams, *_mhc_pre(streams, weights)


def _load_drafter(config):
    speculative = config.speculative_config
    if not speculative or not get_pp_group().is_last_rank:
        return None
    with single_pp_stage():
        return get_model(vllm_config=config, model_config=speculative.draft_model_config)


def _int8_layers(model):
    return sorted({name.split(".")[-2] for name, p in model.named_parameters() if p.dtype == torch.int32})


def _head(model, states):
    head = model.language_model.lm_head
    return head.quant_method.apply(head, states).tolist()


def _drafters_report(drafter, states):
    report = {"int8": _int8_layers(drafter)}
    report["embeddings"] = [_digest(p) for name, p in drafter.named_parameters() if "embed_tokens" in name]
    for layer in drafter.modules():
        if not isinstance(layer, Glm5NextMoE):
            continue
        routed = layer.experts.routed_experts
        report["method"] = type(routed.quant_method).__name__
        if report["method"] == "EXL3MoEMethod":
            report |= _drafting_passes(drafter, routed.quant_method.experts, states)
        elif report["method"] == "Int8MoEMethod":
            # Its kernel needs a GPU, so this gives the last expert's down projection instead.
            _, down, _ = routed.quant_method.experts.args[0].args
            report["down"] = widen(Packed(down.codes[-1], down.scales[-1])).tolist()
    return report


def _drafting_passes(drafter, experts, states):
    ids = torch.arange(8).repeat(len(states), 1)
    weights = torch.ones(ids.shape)
    # As vLLM's speculator does for two requests, whose last accepted rows are 2 and 4.
    drafter.model.set_prefill_rows(torch.tensor([2, 4, 0, 0]))
    first = experts(states, ids, weights)
    drafter.model.set_skip_topk(True)
    return {"first pass": first.tolist(), "later pass": experts(states, ids, weights).tolist()}


def _no_kernels():
    backend = MagicMock()
    backend.get_name.return_value = "FLASH_ATTN"
    backend.get_impl_cls()().configure_mock(
        dcp_world_size=1, use_shardq=False, uses_amx_bmm=False, q_pad_num_heads=None
    )
    return backend


def _plain_gemm(layer, *_, **__):
    layer.cpu_linear = torch.nn.functional.linear


def _digest(tensor):
    return hashlib.sha256(tensor.float().contiguous().numpy()).hexdigest()[:16]
