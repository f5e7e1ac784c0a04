"""The CPU's quicker linear layers, checked against torch's own in values and gradients."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine_contract import PROMPT, complete, gaps, push, request
from instar import Lora, Policy
from instar.engines.builtin.engine import BuiltinEngine
from instar.models import linear
from tiny import batch_of, plain_logprobs, segment, tiny_model, tiny_tokenizer


@pytest.fixture(autouse=True, scope="module", params=["onednn", "mkl"])
def each_kernel_at_every_size(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linear, "_THROUGH_ONEDNN", request.param == "onednn")
        patch.setattr(linear, "_FEW_ROWS", range(65))  # the widest of any CPU
        patch.setattr(linear, "_MIN_WEIGHTS", 0)
        yield


SIZES = st.sampled_from([1, 2, 7, 48, 49, 64, 65, 130])
LAYOUTS = [lambda t: t, lambda t: t.mT.contiguous().mT, lambda t: torch.cat([t, t], -1)[..., ::2], lambda t: t[:0]]


@given(SIZES, SIZES, SIZES, st.booleans(), st.sampled_from(LAYOUTS), st.sampled_from([*LAYOUTS[:3], None]))
def test_values_and_gradients_for_any_shape_and_strides(rows, width, outputs, with_bias, input_layout, gradient_layout):
    torch.manual_seed(0)
    tensors = [input_layout(torch.randn(1, rows, width)), torch.randn(outputs, width), torch.randn(outputs)]
    tensors, results = [tensor.requires_grad_() for tensor in tensors[: 2 + with_bias]], []
    shape = (*tensors[0].shape[:-1], outputs)
    gradient = gradient_layout(torch.randn(shape)) if gradient_layout else torch.ones(()).expand(shape)  # as of a sum
    for function in (linear.linear, torch.nn.functional.linear):
        output = function(*tensors)
        results.append([output, *torch.autograd.grad(output, tensors, gradient)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_through_float32_kernels_has_the_values_and_gradients_of_torchs_own(autocast, monkeypatch):
    monkeypatch.setattr(linear, "_SLOW_BFLOAT16", True)
    torch.manual_seed(0)
    dtype = torch.float32 if autocast else torch.bfloat16
    tensors = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in [(2, 20, 33), (17, 33)]]
    gradient = torch.randn(2, 20, 17, dtype=torch.bfloat16)
    results = []
    for function in (linear.linear, torch.nn.functional.linear):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            output = function(*tensors)
        results.append([output, *torch.autograd.grad(output, tensors, gradient)])
    torch.testing.assert_close(*results, atol=1e-3, rtol=2**-7)  # one step of bfloat16


@pytest.mark.parametrize("settings", [{}, {"activation_checkpointing": True}, {"lora": Lora(2, 4)}], ids=str)
@pytest.mark.parametrize("length", [9, 90])
def test_a_policy_has_the_gradients_of_plain_transformers(length, settings, monkeypatch):
    ids, gradients = list(range(3, 3 + length)), []
    for quick in (True, False):
        monkeypatch.setattr(linear, "_USABLE", quick and linear._USABLE)
        policy = Policy.wrap(tiny_model(), tiny_tokenizer(), **settings)
        (part,) = policy.pack(batch_of(segment(ids, [0] + [1] * (length - 1))))
        (policy.logprobs(part) if quick else plain_logprobs(policy.model, ids)[1:]).mean().backward()
        gradients.append([parameter.grad for parameter in policy.parameters()])
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_a_packed_layer_takes_any_strides(layout):
    layer = torch.nn.Linear(33, 17)
    layer.weight.data = layout(layer.weight.data)
    layer.bias.data = layout(layer.bias.data[None])[0]
    inputs = layout(torch.randn(2, 5, 33))
    expected = layer(inputs)
    linear.speed_up_linear_layers(layer, torch.device("cpu"))
    linear.pack_linear_layers(linear.layers_to_pack(layer))
    with torch.inference_mode():
        torch.testing.assert_close(layer(inputs), expected)


async def test_an_engine_has_the_logprobs_of_plain_transformers_before_and_after_a_push():
    engine = BuiltinEngine(tiny_model(attention_bias=True), tiny_tokenizer())
    assert bool(engine._packed_layers) == linear._USABLE
    await engine.keep_loaded_weights()
    assert gaps(tiny_model(attention_bias=True), PROMPT * 8, await complete(engine, request(PROMPT * 8))).max() < 1e-4
    await push(engine, pushed := tiny_model(attention_bias=True, seed=5), 1)
    assert gaps(pushed, PROMPT * 8, await complete(engine, request(PROMPT * 8))).max() < 1e-4
