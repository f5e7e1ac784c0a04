import math

import pytest
import torch

from instar import InstarError, algorithms
from instar.algorithms import grpo, importance_weights, policy_loss
from instar.policy.packing import pack
from instar_protocol.messages import Turn
from tiny import batch_of, segment

ESTIMATORS = ["grpo", "dr_grpo", "rloo", "reinforce", "reinforce_baseline"]


def micro_batches_of(*segments, max_tokens=100):
    keep = [True] * len(segments)
    return list(pack(batch_of(*segments), keep, max_tokens, True, True, torch.device("cpu"), grammars=None))


def test_grpo_uses_the_sample_deviation_within_each_group():
    advantages = grpo(torch.tensor([1.0, 7, 0, 0, 7, 0]), torch.tensor([0, 1, 0, 0, 1, 0]))
    assert advantages.tolist() == pytest.approx([1.5, 0, -0.5, -0.5, 0, -0.5])


@pytest.mark.parametrize("rewards", [[1.0], [1.0, 1.0], [0.35] * 8, [0.1] * 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_equal_rewards_give_advantages_of_exactly_zero(rewards, dtype, estimator):
    assert not getattr(algorithms, estimator)(torch.tensor(rewards, dtype=dtype), torch.zeros(len(rewards))).any()


@pytest.mark.parametrize("max_tokens", [1, 100])
def test_the_loss_is_a_mean_over_the_batchs_tokens_for_any_split(max_tokens):
    micro_batches = micro_batches_of(
        segment([3, 4], [0, 1]), segment([5, 6, 7, 8], [0, 1, 1, 1]), max_tokens=max_tokens
    )
    losses = [
        policy_loss(micro_batch.behaviour_logprobs, micro_batch, torch.tensor([4.0, 0.0]))
        for micro_batch in micro_batches
    ]
    assert sum(losses).item() == pytest.approx(1.0)


def test_a_correction_counts_in_the_metrics_only_once_it_is_recorded():
    (micro_batch,) = micro_batches_of(segment([3, 4, 5], [0, 1, 1], logprobs=-3.0))
    correction = algorithms.off_policy_correction(
        torch.tensor([-1.0, -2.0]), micro_batch.behaviour_logprobs, micro_batch.sequence_ids
    )
    assert correction.gated.tolist() == [True] and micro_batch.tally.sequences == 0
    micro_batch.record(correction)
    assert (micro_batch.tally.gated, micro_batch.tally.sequences, micro_batch.tally.gap) == (1, 1, 3.0)


def test_ratios_are_truncated_per_token_behind_a_gate_on_each_sequence():
    (micro_batch,) = micro_batches_of(*(segment([first, 4, 5], [0, 1, 1], logprobs=-3.0) for first in (3, 4, 5)))
    ratios = torch.tensor([3.0, 0.25, 0.4, 0.6, 2.5, 1.7])  # geometric means: 0.87, 0.49, 2.06
    logprobs = (ratios.log() - 3).requires_grad_()
    assert importance_weights(logprobs, micro_batch).tolist() == pytest.approx([2, 0.25, 0, 0, 0, 0])
    assert (micro_batch.tally.gated, micro_batch.tally.sequences) == (2, 3)

    policy_loss(logprobs, micro_batch, torch.tensor([3.0, 1, 1])).backward()
    assert logprobs.grad.tolist() == pytest.approx([-3 * 2 / 6, -3 * 0.25 / 6, 0, 0, 0, 0])


def test_an_absurd_behaviour_logprob_leaves_loss_and_gradients_finite():
    (micro_batch,) = micro_batches_of(segment([3, 4, 5], [0, 1, 1], logprobs=[0, -100, -1]))
    logprobs = torch.tensor([-1.0, -1.0], requires_grad=True)
    loss = policy_loss(logprobs, micro_batch, torch.ones(1))
    loss.backward()
    assert math.isfinite(loss.item()) and logprobs.grad.isfinite().all()


@pytest.mark.parametrize("advantages", [torch.ones(3), torch.ones(2, 1)])
def test_advantages_of_another_shape_are_refused(advantages):
    (micro_batch,) = micro_batches_of(segment([3, 4], [0, 1]), segment([5, 6, 7], [0, 1, 1]))
    with pytest.raises(InstarError, match="for 2 episodes"):
        policy_loss(micro_batch.behaviour_logprobs, micro_batch, advantages)


def vector(*values):
    return torch.tensor(values, dtype=torch.float32)


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        ("dr_grpo", [0.75, -0.25, -0.25, -0.25, 1, -1]),
        ("rloo", [1, -1 / 3, -1 / 3, -1 / 3, 2, -2]),
        ("reinforce", [r / math.sqrt(9.5 / 5) for r in (0, -1, -1, -1, 2.5, 0.5)]),
        ("reinforce_baseline", [a / math.sqrt(2.75 / 5) for a in (0.75, -0.25, -0.25, -0.25, 1, -1)]),
    ],
)
def test_estimators_give_the_values_of_their_formulas(estimator, expected):
    advantages = getattr(algorithms, estimator)(vector(1, 0, 0, 0, 3.5, 1.5), torch.tensor([0, 0, 0, 0, 1, 1]))
    assert advantages.tolist() == pytest.approx(expected, abs=1e-6)


def test_returns_and_gae_stop_at_an_episodes_end():
    episodes = torch.tensor([0, 0, 0, 1])
    assert algorithms.discounted_returns(vector(1, 2, 4, 8), episodes, 0.5).tolist() == [3, 4, 4, 8]
    # The differences r + V'/2 - V are 0, 0, -3 and -1, and each step back keeps a quarter.
    advantages, returns = algorithms.gae(vector(0, 0, 1, 2), vector(1, 2, 4, 3), episodes, gamma=0.5, lam=0.5)
    assert advantages.tolist() == [-0.1875, -0.75, -3, -1] and returns.tolist() == [0.8125, 1.25, 1, 2]
    assert algorithms.on_policy_distill(vector(-1, -3), vector(-2, -1)).tolist() == [-1, 2]


def test_a_turns_reward_lies_on_the_last_token_that_can_train():
    tokens = segment([3, 4, 5, 6, 7, 8, 9], [0, 1, 1, 0, 1, 0, 1], temperatures=[0, 1, 1, 0, 0, 0, 1])
    batch = batch_of(segment([3, 4], [0, 1]), tokens)
    batch.episodes[0].turns = [Turn(0, 1, 2, "length", None, 8)]
    batch.episodes[1].turns = [Turn(0, *span, "length", None, r) for span, r in [((1, 3), 1), ((4, 5), 2), ((6, 7), 4)]]
    assert (batch.tokens().turn_ids.tolist(), batch.tokens().rewards.tolist()) == ([0, 1, 1, 3], [8, 0, 3, 4])
    assert batch.turns().numbers.tolist() == [0, 0, 1, 2]


def loss_and_gradient(function, ratios, advantages, *rest, **settings):
    logprobs = (vector(*ratios).log() - 1).requires_grad_()
    losses = function(logprobs, torch.full_like(logprobs, -1), vector(*advantages), *rest, **settings)
    losses.sum().backward()
    return pytest.approx(losses.tolist(), abs=1e-5), pytest.approx(logprobs.grad.tolist(), abs=1e-5)


def test_policy_losses_give_the_values_and_gradients_of_their_formulas():
    ratios, signs = (1.25, 1.5, 0.5, 0.5, 2, 4), (1, 1, 1, -1, -1, -1)
    clipped = loss_and_gradient(algorithms.ppo_clip, ratios, signs, low=0.2, high=0.28, dual=3)
    assert clipped == ([-1.25, -1.28, -0.5, 0.8, 2, 3], [-1.25, 0, -0.5, 0, 2, 0])
    assert loss_and_gradient(algorithms.cispo, ratios, signs, high=0.3)[1] == [-1.25, -1.3, -0.5, 0.5, 1.3, 1.3]
    by_sequence = loss_and_gradient(algorithms.gspo, (2, 0.605, 4, 1), [1] * 4, torch.tensor([0, 0, 1, 1]), high=0.2)
    assert by_sequence == ([-1.1, -1.1, -1.2, -1.2], [-1.1, -1.1, 0, 0])


@pytest.mark.parametrize("loss", ["ppo_clip", "cispo", "gspo", "kl_penalty"])
def test_an_absurd_ratio_leaves_each_loss_finite(loss):
    logprobs, old = vector(-1, -200).requires_grad_(), vector(-200, -1)
    losses = getattr(algorithms, loss)(logprobs, old, vector(1, -1), *[torch.arange(2)] * (loss == "gspo"))
    losses.sum().backward()
    assert losses.isfinite().all() and logprobs.grad.isfinite().all()


@pytest.mark.parametrize(("estimator", "value"), [("k1", 1), ("k2", 0.5), ("k3", math.exp(-1))])
def test_each_kl_estimator_has_the_kls_own_gradient_on_average(estimator, value):
    assert algorithms.kl_penalty(vector(-1), vector(-1), vector(-2), estimator).item() == pytest.approx(value)
    logits = vector(1, 0, -1).requires_grad_()
    policy, old, reference = (logits.log_softmax(0), vector(0, 1, 0).log_softmax(0), vector(0, 0, 2).log_softmax(0))
    expected = (old.exp() * algorithms.kl_penalty(policy, old, reference, estimator)).sum()
    exact = (policy.exp() * (policy - reference)).sum()
    torch.testing.assert_close(*(torch.autograd.grad(kl, logits, retain_graph=True) for kl in (expected, exact)))


@pytest.mark.parametrize("max_tokens", [1, 100])
def test_a_sequence_mean_counts_an_episode_once_however_many_segments_it_has(max_tokens):
    halves = [segment([5, 6], [0, 1], logprobs=0), segment([7, 8, 9], [0, 1, 1], logprobs=-3)]
    micro_batches = micro_batches_of(segment([3, 4], [0, 1], logprobs=-4), halves, max_tokens=max_tokens)
    assert sum(
        algorithms.sequence_mean(-micro_batch.behaviour_logprobs, micro_batch) for micro_batch in micro_batches
    ) == pytest.approx(3)


@pytest.mark.parametrize(
    ("level", "mode", "expected"),
    [
        ("token", "clip", [2, 0.5, 1.8, 1.25]),
        ("token", "mask", [0, 0, 1.8, 1.25]),
        ("sequence", "truncate", [0.64, 0.64, 2, 2]),
        ("sequence", "mask", [0.64, 0.64, 0, 0]),
        ("geometric", "truncate", [0.8, 0.8, 1.5, 1.5]),
    ],
)
def test_each_level_and_mode_of_correction(level, mode, expected):
    (micro_batch,) = micro_batches_of(*(segment([first, 4, 5], [0, 1, 1], logprobs=-3.0) for first in (3, 4)))
    weights = importance_weights(vector(3.2, 0.2, 1.8, 1.25).log() - 3, micro_batch, level=level, mode=mode)
    assert weights.tolist() == pytest.approx(expected, rel=1e-5)


def test_schedules_warm_up_and_then_decay():
    def factors(decay, floor=0.0):
        return pytest.approx([algorithms.lr_factor(step, 5, 2, decay, floor) for step in range(1, 6)])

    assert factors("constant") == [0.5, 1, 1, 1, 1] and factors("linear") == [0.5, 1, 1, 2 / 3, 1 / 3]
    assert factors("cosine", 0.2) == [0.5, 1, 1, 0.8, 0.4]
