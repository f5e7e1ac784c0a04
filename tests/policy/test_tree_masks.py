"""The block-sparse and the compact form of a tree's mask must be the dense form."""

import numpy as np
import pytest
import torch

from instar import Policy
from instar.policy import tree_attention, tree_masks
from tiny import batch_of, segment, tiny_model, tiny_tokenizer


def forest(seed, length):
    """Three prompts, each with four replies that branch at random places."""
    rng, segments = np.random.default_rng(seed), []
    for _ in range(3):
        trunk = rng.integers(3, 50, length).tolist()
        for cut in rng.integers(2, length, 4):
            ids = trunk[:cut] + rng.integers(3, 50, rng.integers(1, length)).tolist()
            segments.append(segment(ids, np.arange(len(ids)) >= 2))
    return batch_of(*segments)


@pytest.mark.parametrize("seed", range(5))
def test_the_listed_blocks_are_exactly_those_with_an_ancestor(seed):
    (micro_batch,) = Policy.wrap(tiny_model(), tiny_tokenizer()).pack(forest(seed, 200), max_tokens=9999)
    ends, positions = micro_batch.layout.subtree_ends, micro_batch.layout.position_ids[0]
    seen = (tree_masks.dense_mask(ends, positions, None, torch.float32) == 0).float()
    listed = tree_masks.block_mask(ends, positions, None).to_dense().bool()
    assert torch.equal(listed, torch.nn.functional.max_pool2d(seen, 128, ceil_mode=True).bool())
    assert listed.float().mean() < 0.4


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])  # the second has sliding windows
def test_block_masks_give_the_dense_masks_logprobs(family, monkeypatch):
    policy, batch = Policy.wrap(tiny_model(family), tiny_tokenizer()), forest(0, 50)
    monkeypatch.setitem(tree_masks.MIN_SPARSE_NODES, "cpu", 10**6)
    dense = policy.score(batch).logprobs
    monkeypatch.setitem(tree_masks.MIN_SPARSE_NODES, "cpu", 0)
    policy._sparse = True
    monkeypatch.delattr(tree_masks, "dense_mask")
    torch.testing.assert_close(policy.score(batch).logprobs, dense, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.05)])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("granite", {}),
        ("gemma3_text", {}),
        ("mistral", {}),
        ("gemma2", {"attn_logit_softcapping": 2.0}),
    ],
)
def test_compact_masks_give_the_dense_masks_gradient(family, settings, dtype, tolerance, monkeypatch):
    policy, gradients = Policy.wrap(tiny_model(family, **settings), tiny_tokenizer(), dtype=dtype), []
    (micro_batch,) = policy.pack(forest(0, 50))
    monkeypatch.setattr(tree_masks, "_GATHER_BLOCK", 37)
    monkeypatch.setattr(tree_attention, "_MIN_BLOCK", 16)
    for nodes in (10**6, 0):
        monkeypatch.setitem(tree_masks.MIN_SPARSE_NODES, "cpu", nodes)
        by_parameter = torch.autograd.grad(policy.logprobs(micro_batch).mean(), policy.parameters())
        gradients.append(torch.cat([gradient.flatten() for gradient in by_parameter]))
        monkeypatch.setattr(tree_masks, "dense_mask", None)
    assert (gradients[0] - gradients[1]).norm() < tolerance * gradients[0].norm()


@pytest.mark.parametrize(("seed", "length"), [(0, 4), (1, 30), (2, 150), (3, 700)])  # the kernel's blocks have 512
def test_attention_by_chains_equals_attention_under_the_dense_mask(seed, length):
    (micro_batch,) = Policy.wrap(tiny_model(), tiny_tokenizer()).pack(forest(seed, length), max_tokens=99999)
    ends, positions = micro_batch.layout.subtree_ends, micro_batch.layout.position_ids[0]
    torch.manual_seed(seed)
    inputs = [torch.randn(1, len(ends), heads, 4).transpose(1, 2).requires_grad_() for heads in (4, 2, 2)]
    mask = tree_masks.dense_mask(ends, positions, None, torch.float32)
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, mask, scale=0.9, enable_gqa=True)
    found = tree_attention.attend_to_ancestors(*inputs, ends, 0.9)
    upstream = torch.randn(expected.shape)
    results = [(output, *torch.autograd.grad(output, inputs, upstream)) for output in (found, expected)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-2), ("bfloat16", 0.1)])
def test_the_compiled_kernel_gives_the_dense_masks_gradient(dtype, tolerance):
    model = tiny_model(head_dim=64).cuda()
    policy = Policy.wrap(model, tiny_tokenizer(), dtype=dtype, activation_checkpointing=True)

    def gradient(batch, sparse):
        policy._sparse = sparse
        model.zero_grad()
        (micro_batch,) = policy.pack(batch, max_tokens=99999)
        assert len(micro_batch.layout.subtree_ends) >= tree_masks.MIN_SPARSE_NODES["cuda"]
        policy.logprobs(micro_batch).mean().backward()
        return torch.cat([parameter.grad.flatten() for parameter in policy.parameters()])

    for batch in (forest(seed, 200 + 150 * seed) for seed in range(3)):
        sparse, dense = gradient(batch, True), gradient(batch, False)
        assert (sparse - dense).norm() < tolerance * dense.norm()
