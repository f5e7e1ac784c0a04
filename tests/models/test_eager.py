"""Trainer and engine against Transformers' eager attention, on models for which a faster way could differ."""

import asyncio
import copy

import numpy as np
import pytest
import torch

from engine_contract import complete, gaps, request
from gradients import gradient, packed_losses
from instar import InstarError, Policy, Prompt, supervised_batches
from instar.engines.builtin.engine import BuiltinEngine
from instar.policy import tree_masks
from instar.policy.backbone import Backbone
from instar.tokens.chat import ChatFormat
from instar_services.config import load_config
from instar_services.trainer.setup import load_policy
from tiny import batch_of, plain_logprobs, saved, segment, tiny_model, tiny_tokenizer

LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
YARN = {"rope_type": "yarn", "factor": 128.0, "original_max_position_embeddings": 32}
MODELS = {
    "capped scores": ("gemma2", {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 1}),
    "a window that the family ignores": ("llama", {"sliding_window": 4}),
    "two attention calls in a layer": ("diffllama", {}),
    "yarn": ("llama", {"rope_parameters": YARN}),
}
# These change their frequencies beyond 32 tokens.
SWITCHING = {
    "longrope": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 32}),
    "dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 8.0}, "max_position_embeddings": 32}),
}
TOKENS = np.random.default_rng(0).integers(3, 300, 60).tolist()


def model_of(case, attention="sdpa"):
    family, settings = (MODELS | SWITCHING)[case]
    model = tiny_model(family, **copy.deepcopy(settings))
    model.set_attn_implementation(attention)
    return model


def sequences_for(case):
    """A short one beside a long one, with which it shares its start."""
    return [TOKENS[:6] + TOKENS[-6:], TOKENS[: 28 if case in SWITCHING else 45]]


def trained(tokens):
    return segment(tokens, np.arange(len(tokens)) > 0)


@pytest.mark.parametrize("max_tokens", [1, 4096], ids=["alone", "as a tree"])
@pytest.mark.parametrize("case", MODELS | SWITCHING)
def test_the_trainers_gradient_is_that_of_eager_attention(case, max_tokens, monkeypatch):
    monkeypatch.setattr(tree_masks, "_GATHER_BLOCK", 16)
    sequences = sequences_for(case)
    policy = Policy.wrap(model_of(case), tiny_tokenizer())
    assert policy.trains_on_trees
    batch = batch_of(*map(trained, sequences))
    ours = gradient(policy, packed_losses(policy, batch, torch.ones(2), max_tokens=max_tokens))

    eager = model_of(case, "eager")
    logprobs = torch.cat([plain_logprobs(eager, tokens)[1:] for tokens in sequences])
    expected = torch.autograd.grad(-logprobs.mean(), list(eager.parameters()))
    torch.testing.assert_close(policy.score(batch, max_tokens=max_tokens).logprobs, logprobs, atol=1e-4, rtol=0)
    torch.testing.assert_close(ours, torch.cat([each.flatten() for each in expected]), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("case", MODELS | SWITCHING)
async def test_the_engine_samples_from_eager_attention(case):
    engine = BuiltinEngine(model_of(case), tiny_tokenizer(), step_tokens=16, cache_tokens=256)
    engine.version = 0
    prompts = sequences_for(case)
    replies = await asyncio.gather(*(complete(engine, request(prompt, 4)) for prompt in prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert gaps(model_of(case, "eager"), prompt, reply).max() < 1e-4


def test_capped_scores_work_in_bfloat16():
    batch = batch_of(*map(trained, sequences_for("capped scores")))
    rough, exact = (Policy.wrap(model_of("capped scores"), tiny_tokenizer(), dtype=d) for d in ("bfloat16", "float32"))
    gradients = [gradient(policy, packed_losses(policy, batch, torch.ones(2))) for policy in (rough, exact)]
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99


def test_capped_scores_are_refused_where_the_cap_would_be_left_out(monkeypatch):
    monkeypatch.setattr(Backbone, "windows", lambda _: None)  # as under context parallelism
    with pytest.raises(InstarError, match="caps its attention scores"):
        Policy.wrap(model_of("capped scores"), tiny_tokenizer())


@pytest.mark.parametrize("case", SWITCHING)
def test_a_run_that_could_pass_the_switch_is_refused_when_the_model_loads(case, tmp_path):
    name = saved(model_of(case), tmp_path / "model")
    (tmp_path / "run.toml").write_text("model = {name = 'model', device = 'cpu'}\nagent.path = 'a'\ndata.train = 'a'")
    with pytest.raises(InstarError, match=r"rollout\.max_length to 32"):
        load_policy(load_config(tmp_path / "run.toml"))
    load_policy(load_config(tmp_path / "run.toml", ["rollout.max_length=32"]))
    assert ChatFormat.load(name).context_limit == 32  # for an evaluation or a judge, which have no trainer


def test_a_conversation_past_the_switch_is_refused_before_the_first_supervised_step():
    chats = [Prompt([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b" * n}]) for n in (1, 40)]
    batches = supervised_batches(chats, Policy.wrap(model_of("longrope"), tiny_tokenizer()), size=1)
    with pytest.raises(InstarError, match=r"conversation 2: .*beyond 32 tokens"):
        next(batches)
