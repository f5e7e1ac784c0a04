"""Supports, and what the trainer and the checks do with shaped replies. Engines' tests are in shaping_contract.py."""

import numpy as np
import pytest
import torch

from gradients import gradient
from instar import InstarError, Policy, SamplingParams
from instar.algorithms import off_policy_correction
from instar.policy import logprobs as logprobs_module
from instar.sampling.cuts import logits_to_draw_from
from instar.sampling.draws import Draw
from instar.sampling.supports import pack_support
from instar_protocol.messages import MAX_SUPPORT, Sampling, ShapedReply
from instar_services.agent_pool.loading import check_agent_files
from shaped import END, EQUATION, KINDS, masked_logprobs
from tasks import task_config
from tiny import VOCABULARY, batch_of, segment, tiny_model, tiny_tokenizer

CONTEXT = [5, 9, 14]
REPLY = [*tiny_tokenizer().encode("11=1"), END]


def support_size(logits, **settings):
    cut = logits_to_draw_from(logits[None], [Draw(Sampling(1, **settings), np.array([1]), 1)])
    return int(cut.isfinite().sum())


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"top_p": 0.9}, MAX_SUPPORT),
        ({"min_p": 0.5}, MAX_SUPPORT),
        ({"top_k": 2000}, MAX_SUPPORT),
        ({"top_p": 0.1}, 410),  # a share of all 4,096 tokens, and not of the likeliest 512
        ({"top_p": 0.105, "top_k": 100}, 11),
        ({"top_p": 0.0}, 1),
    ],
)
def test_a_flat_distribution_has_a_bounded_support(settings, size):
    logits = torch.zeros(4096)
    assert support_size(logits, **settings) == size


def equation(supports=(), versions=0, logprobs=-1.0, **settings):
    sampling = Sampling(9, 0.8, [], [END], **settings)
    reply = ShapedReply(len(CONTEXT), len(CONTEXT + REPLY), sampling, [pack_support(ids) for ids in supports])
    mask = [0] * len(CONTEXT) + [1] * len(REPLY)
    return segment(CONTEXT + REPLY, mask, logprobs, versions, 0.8, shaped=[reply])


@pytest.fixture
def policy():
    return Policy.wrap(tiny_model(), tiny_tokenizer())


def test_a_token_without_an_alternative_has_no_logprob_entropy_or_gradient(policy):
    (micro_batch,) = policy.pack(batch_of(equation(grammar=EQUATION)))
    scores = policy.forward(micro_batch, entropy=True)
    assert (scores.logprobs[2], scores.entropy[2]) == (0, 0)
    assert not gradient(policy, [scores.logprobs[2] + scores.entropy[2]]).any()


def test_equal_tokens_under_other_settings_share_no_row_in_any_chunk(policy, monkeypatch):
    monkeypatch.setitem(logprobs_module.LOGITS_PER_CHUNK, "cpu", 4 * VOCABULARY)
    pairs = [[token, 100] for token in REPLY]
    segments = [equation(), equation(pairs, top_k=2), equation(**KINDS["grammar"]), equation(**KINDS["penalties"])]
    segments[0].shaped, replies = [], [each.shaped[0] for each in segments]
    (micro_batch,) = policy.pack(batch_of(*segments))
    found = policy.logprobs(micro_batch)[micro_batch.token_index.argsort()]
    expected = torch.cat([masked_logprobs(policy.model, r.sampling, CONTEXT, REPLY, r.supports) for r in replies])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(gradient(policy, [found.sum()]), gradient(policy, [expected.sum()]), atol=1e-3, rtol=0)


def test_tokens_that_are_too_old_to_train_still_move_the_grammar_and_count_for_penalties(policy):
    stale_start = equation(versions=[0] * 5 + [9] * 3, grammar=EQUATION, frequency_penalty=1.0)
    found = policy.score(batch_of(stale_start, version=9)).logprobs
    expected = masked_logprobs(policy.model, stale_start.shaped[0].sampling, CONTEXT, REPLY)[2:]
    torch.testing.assert_close(found, expected.detach(), atol=1e-4, rtol=0)


def test_tokens_without_an_alternative_do_not_thin_out_the_consistency_check(policy):
    batch = batch_of(equation(logprobs=[0, 0, 0, -1, -1, 0, 0, -1], grammar=EQUATION))
    (micro_batch,) = policy.pack(batch)
    logprobs = policy.logprobs(micro_batch).detach()
    micro_batch.record(off_policy_correction(logprobs, micro_batch.behaviour_logprobs, micro_batch.sequence_ids))
    assert len(batch.tally.fresh_gaps) == 4  # also the token that the engine alone took for certain


def test_ids_outside_their_grammar_stop_the_trainer(policy):
    with pytest.raises(InstarError, match="left its constraint"):
        policy.score(batch_of(equation(grammar="start: /[a-z]+/")))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"top_p": 1.5}, "top_p must be from 0 to 1"),
        ({"min_p": float("nan")}, "min_p"),
        ({"top_k": 2.5}, "whole number"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"logit_bias": {"the": 1}}, "token ids"),
        ({"logit_bias": {7: 1e9}}, "from -100 to 100"),
        ({"regex": "a", "choices": ["b"]}, "one constraint"),
        ({"choices": "yes"}, "list of non-empty strings"),
        ({"json_schema": {"const": {1}}}, "plain JSON"),
    ],
)
def test_a_bad_setting_is_named(settings, cause):
    with pytest.raises(InstarError, match=cause):
        SamplingParams(**settings).checked()


def test_a_constraint_replaces_an_earlier_one_and_an_empty_regex_lifts_it():
    earlier = SamplingParams.of(SamplingParams(top_k=3, json_schema={}).checked())
    assert SamplingParams(temperature=0.5).over(earlier).checked().constraint.json_schema == "{}"
    assert SamplingParams(choices=["a"]).over(earlier).checked().constraint.choices == ["a"]
    assert SamplingParams(regex="").over(earlier).checked() == Sampling(512, top_k=3)


def test_a_configs_broken_constraint_is_named_before_any_model_loads(tmp_path, model_folder):
    code = "def one(reply): return 1"
    config = task_config(tmp_path, model_folder, code, f"agent.rewards=['{tmp_path}/task.py:one']", "rollout.regex=(a")
    with pytest.raises(InstarError, match=r"rollout\.regex: the constraint cannot be compiled"):
        check_agent_files(config)
