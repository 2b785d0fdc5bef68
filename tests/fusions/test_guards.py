import copy
import importlib

import pytest
import torch

from sparkfleet_runtime import fusions
from sparkfleet_runtime.fusions import decode, switch
from sparkfleet_runtime.fusions.guards import launches

pytestmark = pytest.mark.usefixtures("checkout")


@pytest.fixture(params=switch.ARCHITECTURES)
def model(request):
    with torch.no_grad():
        yield decode.tiny(request.param)


def both(run):
    """The result without the fusions, and with them."""
    plain = run()
    fusions.enable()
    return plain, run()


def close(plain, fused):
    return (plain.float() - fused.float()).norm() < 0.03 * plain.float().norm()


def test_a_decode_uses_all_three_and_keeps_inputs_and_hidden_states(model):
    plain, fused = both(lambda: decode.results(model))
    assert (launches["rope"], launches["add_rmsnorm"]) == (4, 4)
    assert launches["rmsnorm"] > 0
    assert torch.equal(plain["inputs_embeds of step 1"], fused["inputs_embeds of step 1"])
    assert [name for name in plain if not close(plain[name], fused[name])] == []


def test_a_mask_by_position_is_obeyed(model):
    inner, hidden = model.model, torch.randn(1, 1, 192, dtype=torch.bfloat16)
    cache = model(torch.tensor([[1, 2, 3]])).past_key_values
    positions = torch.tensor([[3]])
    angles = inner.rotary_emb(hidden, positions)

    def step(*visible):
        mask = torch.tensor(visible, dtype=torch.bool).view(1, 1, 1, 4)
        return inner.layers[0](hidden, mask, positions, copy.deepcopy(cache), True, angles)

    plain, fused = both(lambda: step(0, 0, 0, 1))
    assert launches["add_rmsnorm"] == 1
    assert close(plain, fused)
    assert not close(plain, step(1, 1, 1, 1))


@pytest.mark.parametrize("change", ["meta", torch.float32, torch.float16])
def test_other_devices_and_types_take_the_original_path(model, change):
    inner = model.to(change).model
    hidden = torch.ones(1, 1, 192, dtype=inner.dtype, device=inner.device)
    angles = (torch.ones_like(hidden[..., :48]),) * 2
    fusions.enable()
    assert inner.layers[0](hidden, position_embeddings=angles).shape == hidden.shape
    assert not launches


def test_training_gets_the_same_gradients(model):
    def gradient():
        with torch.enable_grad():
            loss = model(torch.tensor([[7]])).logits.float().square().sum()
            return torch.autograd.grad(loss, model.model.layers[0].input_layernorm.weight)[0]

    assert torch.equal(*both(gradient))
    assert not launches


def test_a_batch_is_rotated_by_the_original(model):
    tokens, positions = torch.tensor([[1], [2]]), torch.tensor([[0], [9]])
    assert close(*both(lambda: model(tokens, position_ids=positions).logits))
    assert (launches["rope"], launches["add_rmsnorm"]) == (0, 2)


def test_hooks_see_what_they_saw_before(model):
    seen, layers = [], model.model.layers
    layers[0].self_attn.register_forward_hook(lambda _, __, output: seen.append(output[0]))
    layers[1].post_attention_layernorm.register_forward_hook(lambda _, __, output: seen.append(output))
    both(lambda: model(torch.tensor([[7]])))
    assert len(seen) == 4
    assert close(seen[0], seen[2])
    assert close(seen[1], seen[3])


def test_each_architecture_falls_back_to_its_own_rope(monkeypatch):
    modules = {name: importlib.import_module(switch.model_code(name)) for name in switch.ARCHITECTURES}
    for name, module in modules.items():
        monkeypatch.setattr(module, "apply_rotary_pos_emb", lambda *_, name=name: name)
    fusions.enable()
    arguments = [torch.ones(1, 2, 3, 8)] * 4
    assert [module.apply_rotary_pos_emb(*arguments) for module in modules.values()] == ["llama", "qwen3"]
    fusions.disable()
