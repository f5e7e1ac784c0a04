"""Packing, log-probs and the loss, checked against separate sequences through plain Transformers."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from gradients import gradient, packed_losses
from instar import InstarError, Lora, Policy
from instar.policy import logprobs
from instar.policy.logprobs import chosen_logprobs
from tiny import FAMILIES, batch_of, plain_logprobs, segment, tiny_model, tiny_tokenizer


@functools.cache
def policy_of(family="llama", device="cpu"):
    return Policy.wrap(tiny_model(family).to(device), tiny_tokenizer(), dtype="float32")


@st.composite
def segments(draw):
    """Few distinct tokens, so that prefixes are shared often, and trained by some sharers but not others."""
    tokens = draw(st.lists(st.tuples(st.integers(3, 4), st.booleans()), min_size=1, max_size=10))
    ids, mask = [draw(st.integers(3, 4)), *(t for t, _ in tokens)], [False, *(m for _, m in tokens)]
    return segment(ids, mask, temperatures=draw(st.sampled_from([1.0, 0.7])))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", FAMILIES)
@given(
    episodes=st.lists(
        st.tuples(st.lists(segments(), min_size=1, max_size=2), st.sampled_from([-1.5, 0.0, 0.5, 2.0])),
        min_size=1,
        max_size=6,
    ),
    max_tokens=st.sampled_from([1, 12, 25, 1000]),
)
def test_packed_gradients_equal_those_of_separate_sequences(family, device, episodes, max_tokens):
    policy, batch = policy_of(family, device), batch_of(*(played for played, _ in episodes))
    advantages = torch.tensor([advantage for _, advantage in episodes])
    total = sum(s.loss_mask.sum() for _, s in batch.segments())
    separate = (
        -advantages[i] * plain_logprobs(policy.model, s.token_ids, s.temperatures)[s.loss_mask].sum() / total
        for i, s in batch.segments()
        if s.loss_mask.any()
    )
    packed = packed_losses(policy, batch, advantages, keep=advantages != 0, max_tokens=max_tokens)
    torch.testing.assert_close(gradient(policy, packed), gradient(policy, separate), atol=1e-4, rtol=1e-3)


@given(st.lists(segments(), min_size=1, max_size=8), st.integers(10, 60))
def test_micro_batches_keep_their_budget_and_one_micro_batch_holds_each_prefix_once(drawn, max_tokens):
    batch = batch_of(*drawn)
    assert all(p.layout.input_ids.numel() <= max_tokens for p in policy_of().pack(batch, max_tokens=max_tokens))
    ends = [(s, np.flatnonzero(s.loss_mask)[-1]) for s in drawn if s.loss_mask.any()]
    prefixes = {tuple(s.token_ids[: length + 1]) for s, end in ends for length in range(end)}
    assert sum(micro_batch.layout.input_ids.numel() for micro_batch in policy_of().pack(batch)) == len(prefixes)


@pytest.mark.parametrize(
    ("family", "input_ids", "position_ids", "subtree_ends", "predictors"),
    [
        ("llama", [[3, 4, 5, 7]], [[0, 1, 2, 2]], [4, 4, 3, 4], [1, 2, 1, 3]),
        ("lfm2", [[3, 4, 5], [3, 4, 7]], [[0, 1, 2], [0, 1, 2]], None, [1, 2, 4, 5]),
    ],
)
def test_the_layouts_match_their_modules_example(family, input_ids, position_ids, subtree_ends, predictors):
    batch = batch_of(segment([3, 4, 5, 6], [0, 0, 1, 1]), segment([3, 4, 7, 8], [0, 0, 1, 1]))
    (micro_batch,) = policy_of(family).pack(batch)
    layout = micro_batch.layout
    assert layout.input_ids.tolist() == input_ids
    assert layout.position_ids.tolist() == position_ids
    assert (None if layout.subtree_ends is None else layout.subtree_ends.tolist()) == subtree_ends
    assert layout.predictors.tolist() == predictors


def long_episodes(shared, own):
    """Eight episodes, of which only the part that they do not share trains."""
    rng = np.random.default_rng(0)
    start = rng.integers(20, 300, shared).tolist()
    rows = [[*start, 3 + index, *rng.integers(3, 300, own - 1)] for index in range(8)]
    return batch_of(*(segment(row, np.arange(shared + own) >= shared) for row in rows))


@pytest.mark.parametrize(
    ("shared", "own", "sizes"),
    [(12000, 1001, [20000]), (900, 301, [2400, 1800]), (600, 601, [1200] * 8), (900, 101, [1000] * 8)],
)
def test_long_segments_share_a_tree_of_up_to_twice_their_length(shared, own, sizes):
    layouts = [each.layout for each in policy_of().pack(long_episodes(shared, own), max_tokens=1024)]
    assert [layout.input_ids.numel() for layout in layouts] == sizes
    assert {layout.recomputes for layout in layouts} == {sizes[0] > 1024}


def test_long_segments_have_their_separate_gradients_and_keep_less_than_the_budget_does():
    policy, batch = Policy.wrap(tiny_model(num_hidden_layers=4), tiny_tokenizer()), long_episodes(1200, 100)
    advantages = torch.arange(8) - 3.5

    def kept_values(batch):
        (micro_batch,) = policy.pack(batch, max_tokens=512)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: (saved.append(t.numel()), t)[1], lambda t: t):
            policy.logprobs(micro_batch)
        return sum(saved)

    assert kept_values(batch) < kept_values(long_episodes(300, 27))
    assert not any("forward" in vars(layer) for layer in policy.model.model.layers)
    separate = (
        -advantages[i] * plain_logprobs(policy.model, s.token_ids)[s.loss_mask].sum() / 800 for i, s in batch.segments()
    )
    packed = packed_losses(policy, batch, advantages, max_tokens=512)
    torch.testing.assert_close(gradient(policy, packed), gradient(policy, separate), atol=1e-4, rtol=1e-3)


def test_samples_without_a_gradient_are_not_forwarded():
    batch = batch_of(segment([3, 4, 5], [0, 1, 1]), segment([6, 7, 8, 9], [0, 0, 1, 1]))
    (micro_batch,) = policy_of().pack(batch, torch.tensor([True, False]))
    assert (micro_batch.layout.input_ids.tolist(), micro_batch.batch_tokens) == ([[3, 4]], 4)


def test_old_and_greedy_tokens_are_masked_and_the_rest_of_the_episode_trains():
    mixed = segment([3, 4, 5, 6, 7], [0, 1, 1, 1, 1], versions=[0, 2, 3, 5, 5], temperatures=[0, 1, 1, 1, 0])
    (micro_batch,) = policy_of().pack(batch_of(mixed, version=5, max_lag=2))
    assert (micro_batch.token_ids.tolist(), micro_batch.lags.tolist(), micro_batch.batch_tokens) == ([5, 6], [2, 0], 2)


def test_the_trainer_scores_at_the_sampling_temperature():
    one = torch.tensor([0])
    logprob = chosen_logprobs(lambda h: h, 2, torch.tensor([[2.0, 0.0]]), one, one, torch.tensor([0.5]))
    assert logprob.item() == pytest.approx(-0.0181, abs=1e-4)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_a_large_vocabulary_needs_no_full_logits_tensor():
    tokens, vocabulary = 2048, 150_000
    policy = Policy.wrap(tiny_model(vocab_size=vocabulary), tiny_tokenizer())
    ids = np.random.default_rng(0).integers(vocabulary, size=(8, 1 + tokens // 8))
    batch = batch_of(*(segment(row, np.arange(len(row)) > 0) for row in ids))
    saved = []
    keep = torch.autograd.graph.saved_tensors_hooks(lambda t: (saved.append(t.numel()), t)[1], lambda t: t)
    with LargestTensor() as largest, keep:
        chunked = gradient(policy, packed_losses(policy, batch, torch.ones(8)))
    assert max(largest.size, sum(saved)) < tokens * vocabulary / 8
    plain = gradient(policy, (-plain_logprobs(policy.model, row).sum() / tokens for row in ids))
    torch.testing.assert_close(chunked, plain, atol=1e-5, rtol=1e-3)


def test_the_heads_gradient_is_summed_over_chunks_in_float32(monkeypatch):
    """In bfloat16, a sum stops growing after 256 equal terms."""
    model, tokens = tiny_model(tie_word_embeddings=False), 1024
    monkeypatch.setitem(logprobs.LOGITS_PER_CHUNK, "cpu", model.config.vocab_size)  # a row for each chunk
    hidden, head = torch.randn(32).expand(tokens, 32), logprobs.OutputHead(model, torch.bfloat16)

    def head_gradient(count):
        arguments = torch.arange(count), torch.full((count,), 7), torch.ones(count)
        total = chosen_logprobs(head.gathered(), head.width, hidden, *arguments).sum()
        return torch.autograd.grad(total, model.lm_head.weight)[0]

    torch.testing.assert_close(head_gradient(tokens), tokens * head_gradient(1))


def test_lora_holds_frozen_matrices_in_bfloat16_only_if_that_loses_no_bit(tmp_path):
    for stored, held in [(torch.bfloat16, torch.bfloat16), (torch.float32, torch.float32)]:
        start = tiny_model().to(stored).float().state_dict()
        policy = Policy.wrap(tiny_model().to(stored), tiny_tokenizer(), dtype="bfloat16", lora=Lora(2, 4))
        assert policy.model.lm_head.weight.dtype == held and {p.dtype for p in policy.parameters()} == {torch.float32}
        policy.save(tmp_path / "final", replace=True)
        saved = AutoModelForCausalLM.from_pretrained(tmp_path / "final").state_dict()
        torch.testing.assert_close(saved, start, atol=0, rtol=0)


def test_dropout_never_touches_the_scores():
    policy = Policy.wrap(tiny_model(attention_dropout=0.5).train(), tiny_tokenizer())
    (micro_batch,) = policy.pack(batch_of(segment([3, 4, 5, 6], [0, 1, 1, 1])))
    assert torch.equal(policy.logprobs(micro_batch), policy.logprobs(micro_batch))


def test_a_model_with_an_unknown_step_after_its_head_is_refused():
    model = tiny_model()
    model.register_forward_hook(lambda _, __, output: type(output)(**{**output, "logits": output.logits * 2}))
    with pytest.raises(InstarError, match="transforms its logits"):
        Policy.wrap(model, tiny_tokenizer())


def test_bfloat16_compute_keeps_float32_weights(model_folder):
    policy = Policy.load(str(model_folder), dtype="bfloat16", device="cpu")
    batch = batch_of(segment([3, 4, 5, 6], [0, 1, 1, 1]), segment([3, 4, 7, 8], [0, 1, 1, 1]))
    assert {p.dtype for p in policy.parameters()} == {torch.float32}
    rough, exact = (gradient(p, packed_losses(p, batch, torch.ones(2))) for p in (policy, policy_of()))
    assert torch.cosine_similarity(rough, exact, dim=0) > 0.99 and not torch.equal(rough, exact)


def test_a_saved_policy_loads_in_transformers_and_never_overwrites(tmp_path):
    policy_of().save(tmp_path / "model")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert torch.equal(plain_logprobs(loaded, [3, 4, 5]), plain_logprobs(policy_of().model, [3, 4, 5]))
    with pytest.raises(InstarError, match="already exists"):
        policy_of().save(tmp_path / "model")
