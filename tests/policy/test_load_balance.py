"""The load-balancing loss, against its formula on each sequence alone."""

import pytest
import torch
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from gradients import gradient
from instar import InstarError, Policy
from instar.algorithms import sequence_mean
from instar.models.experts import expert_blocks, router_of
from mixtures import MOE, moe
from replay import sampled_batch
from tiny import batch_of, segment, tiny_model, tiny_tokenizer

IDS = [[3, 4, 5, 6, 7, 8], [3, 4, 5, 9], [3, 4, 10, 11, 12], [13, 14, 15]]
BATCH = batch_of(*(segment(ids, [0, 0] + [1] * (len(ids) - 2)) for ids in IDS))


def losses(policy, batch, **packing):
    for micro_batch in policy.pack(batch, **packing):
        scores = policy.forward(micro_batch, load_balance=True)
        yield sequence_mean(scores.load_balance, micro_batch)


def plain_loss(model, ids, family):
    """Computes each router's logits anew, from the input of its block."""
    terms = []

    def add_term(block, inputs):
        router = router_of(block)
        logits = torch.nn.functional.linear(inputs[0][0], router.weight, getattr(router, "bias", None))
        scores = logits.sigmoid() if family == "deepseek_v3" else logits.softmax(-1)
        terms.append((scores / scores.sum(-1, keepdim=True)).mean(0))

    def weigh_term(_, inputs):
        counts = torch.bincount(inputs[1].flatten(), minlength=8)
        terms[-1] = 8 * (terms[-1] * counts / counts.sum()).sum()

    blocks = expert_blocks(model).values()
    hooks = [block.register_forward_pre_hook(add_term) for block in blocks]
    hooks += [block.experts.register_forward_pre_hook(weigh_term) for block in blocks]
    model(torch.tensor([ids[:-1]]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(terms).mean()


@pytest.mark.parametrize("family", MOE)
@pytest.mark.parametrize("packing", ["one tree", "small trees", "rows", "checkpointed"])
def test_the_gradient_is_that_of_each_sequence_alone(family, packing):
    policy = Policy.wrap(moe(family), tiny_tokenizer(), activation_checkpointing=packing == "checkpointed")
    policy.trains_on_trees &= packing != "rows"
    found = gradient(policy, losses(policy, BATCH, max_tokens=6 if packing == "small trees" else 100))

    plain = Policy.wrap(moe(family), tiny_tokenizer())
    expected = gradient(plain, (plain_loss(plain.model, ids, family) / len(IDS) for ids in IDS))
    assert expected.any()
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


def test_on_one_layer_it_is_the_loss_of_transformers_over_top_k():
    model = tiny_model("qwen3_moe", num_hidden_layers=1)
    logits = model(torch.tensor([IDS[0][:-1]]), output_router_logits=True).router_logits
    [found] = losses(Policy.wrap(model, tiny_tokenizer()), batch_of(BATCH.episodes[0].segments))
    torch.testing.assert_close(found, load_balancing_loss_func(logits, 4, 2) / 2)


def test_it_counts_the_replayed_experts():
    policy, batch = Policy.wrap(moe(), tiny_tokenizer()), sampled_batch(moe(seed=1))
    replayed = sum(losses(policy, batch))
    for _, each in batch.segments():
        each.experts = None
    assert replayed < sum(losses(policy, batch)) - 0.05  # the router's own choices have its highest scores


def test_a_dense_model_is_refused():
    with pytest.raises(InstarError, match="no load to balance"):
        next(losses(Policy.wrap(tiny_model(), tiny_tokenizer()), BATCH))
