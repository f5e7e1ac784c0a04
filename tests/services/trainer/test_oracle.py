"""The stock trainer's gradients equal the oracle's, for each estimator, loss and term."""

import numpy as np
import pytest
import torch

from instar import Batch, Episode, Group, Prompt, Turn
from instar.sampling.supports import pack_support
from instar_protocol.messages import Sampling, ShapedReply
from instar_services.config import load_config
from instar_services.trainer.loop import train
from oracle import Oracle, plain_model
from shaped import END, KINDS, sampled_logprobs
from tiny import saved, segment, tiny_model, tiny_tokenizer

VERSION = 9  # so the default max_lag of 8 leaves out the tokens of version 0
ESTIMATORS = ["grpo", "dr_grpo", "rloo", "reinforce", "reinforce_baseline"]
# Ratios are 1 in a batch's first update, so only later ones can show a clip.
TWICE = "train.epochs=2"
CASES = [
    *(f"train.estimator={name}" for name in ESTIMATORS),
    *(f"train.estimator={name} train.per_turn=true train.gamma=0.5" for name in ESTIMATORS),
    "train.estimator=gae",
    f"train.estimator=gae train.gamma=0.9 train.gae_lambda=0.8 train.value_coef=0.3 {TWICE}",
    f"train.estimator=on_policy_distill frozen.model=TEACHER {TWICE}",
    f"train.loss=ppo_clip {TWICE}",
    f"train.loss=ppo_clip train.clip_low=0.05 train.clip_high=0.3 {TWICE}",
    "train.loss=ppo_clip train.dual_clip=1.01 train.minibatches=2",  # another group's update raises some ratios
    "train.loss=gspo train.aggregation=sequence_mean train.minibatches=2",
    f"train.loss=gspo train.clip_low=0.5 train.clip_high=0.8 {TWICE}",
    f"train.loss=cispo {TWICE}",
    f"train.loss=cispo train.clip_low=0.1 train.clip_high=0.2 {TWICE}",
    *(f"train.kl_coef=0.3 train.kl_estimator={name} {TWICE}" for name in ("k1", "k2", "k3")),
    "train.entropy_coef=0.5 train.correction_mode=mask",
    *(
        f"train.correction_level={level} train.correction_mode={mode} train.ratio_bounds=[0.9,1.1]"
        for level in ("token", "sequence", "geometric")
        for mode in ("truncate", "clip", "mask")
    ),
    "train.gate=[0.9,1.1] train.max_lag=0 rollout.ahead=0",
    "train.max_grad_norm=0.01",
    "train.mask_cut_replies=true train.per_turn=true train.aggregation=sequence_mean",
    "train.mask_cut_replies=true train.kl_coef=0.3 train.estimator=gae",
    f"train.minibatches=2 {TWICE}",
    "lora.rank=2 lora.alpha=6 train.kl_coef=0.3",
    "train.estimator=gae train.kl_coef=0.3 train.entropy_coef=0.1 train.aggregation=sequence_mean train.minibatches=3",
]


def shaped_reply(random, token_ids, turn, kind):
    """Makes the turn's tokens fit a kind of settings. A support is its token and up to four others."""
    sampling = Sampling(3, stop_token_ids=[END], **KINDS[kind])
    if sampling.grammar:
        token_ids[turn.start : turn.end] = tiny_tokenizer().encode("47=")
    supports = [[token, *random.integers(100, 300, random.integers(5))] for token in token_ids[turn.start : turn.end]]
    return ShapedReply(turn.start, turn.end, sampling, [pack_support(ids) for ids in supports] * sampling.cuts)


def episode(model, random, prompt, segment_of_turn, rewards, versions=None, temperature=1.0, gap=(0, 0.3), kinds=()):
    """A turn is a token of context and a reply of three. `gap` is the mean and deviation of the engine's error.

    `kinds` names the settings that shaped the first turns.
    """
    ids = {index: list(prompt) for index in sorted(segment_of_turn)}
    turns = []
    for index, reward in zip(segment_of_turn, rewards, strict=True):
        ids[index] += random.integers(3, 100, 4).tolist()
        finish = "length" if reward == 0.25 else "stop_token"
        turns.append(Turn(index, len(ids[index]) - 3, len(ids[index]), finish, None, reward))
    segments = []
    for index, token_ids in ids.items():
        sampled_by = np.full(len(token_ids), -1)
        for turn, version in zip(turns, versions or [VERSION] * len(turns), strict=True):
            if turn.segment == index:
                sampled_by[turn.start : turn.end] = version
        own_turns = [(turn, kind) for turn, kind in zip(turns, kinds, strict=False) if turn.segment == index]
        shaped = [shaped_reply(random, token_ids, turn, kind) for turn, kind in own_turns]
        played = segment(token_ids, sampled_by >= 0, 0, sampled_by, temperature, shaped=shaped)
        logprobs = sampled_logprobs(model, played, temperature or 1).detach().numpy()
        played.logprobs[played.loss_mask] = (logprobs + random.normal(*gap, len(token_ids)))[played.loss_mask]
        segments.append(played)
    return Episode("", sum(rewards), sum(rewards), "done", segments, turns)


def awkward_batch(model):
    random = np.random.default_rng(0)
    groups = {
        (5, 6, 7): [
            {"segment_of_turn": [0], "rewards": [1.0], "gap": (0.0, 0.01)},
            {"segment_of_turn": [0, 0], "rewards": [0.25, -1.0], "temperature": 0.7},
            {"segment_of_turn": [0, 1, 0, 0], "rewards": [0.5, 0.0, 2.0, 0.25]},  # tokens out of the order of time
            {"segment_of_turn": [0], "rewards": [3.0], "gap": (2.0, 0.3)},  # gated
        ],
        (5, 6, 8, 9): [
            {"segment_of_turn": [0, 0, 0], "rewards": [1.0, 0.5, 0.25], "versions": [0, VERSION - 1, VERSION]},
            {"segment_of_turn": [0, 1], "rewards": [0.0, 4.0], "versions": [VERSION, 0]},
            {"segment_of_turn": [0], "rewards": [2.0], "temperature": 0.0},  # in the baseline, with no gradient
            {"segment_of_turn": [0, 1, 0], "rewards": [1.5, 0.0, 0.0], "kinds": ["top_p", "grammar", "penalties"]},
            {"segment_of_turn": [0, 0], "rewards": [0.5, 0.0], "kinds": ["repetition", "top_k"], "temperature": 0.7},
        ],
        (10, 11): [
            {"segment_of_turn": [0], "rewards": [1.0]},
            {"segment_of_turn": [0, 0], "rewards": [0.5, 0.5]},  # the same reward, so no advantage
        ],
    }
    return [
        Group(str(prompt), "train", Prompt(""), [episode(model, random, prompt, **each) for each in episodes])
        for prompt, episodes in groups.items()
    ]


class OneBatch:
    """Stands in for the run: it gives the trainer a batch, and notes the weights and gradients of each update."""

    def __init__(self, folder, teacher):
        self.dir = folder
        self.teacher = teacher
        self.updates = []

    def resume(self, policy, optimizer, **_):
        self.model = policy.model
        named = [*policy.model.named_parameters(), ("value_head", policy.value_head)]
        trained = {name: weight for name, weight in named if weight is not None and weight.requires_grad}
        torch.manual_seed(0)
        for weight in trained.values():  # away from the reference, and from the zeros of value head and adapters
            weight.data += 0.02 * torch.randn_like(weight)

        def note(*_):
            weights = {name: weight.detach().double() for name, weight in trained.items()}
            self.updates.append((weights, {name: weight.grad.double() for name, weight in trained.items()}))

        optimizer.register_step_pre_hook(note)
        return True

    def batches(self, prompts, *, max_lag, **_):
        self.batch = Batch(1, VERSION, awkward_batch(self.model), max_lag)
        yield self.batch

    def teacher_logprobs(self, batch):
        scores = [sampled_logprobs(self.teacher, s, 1.0)[batch.trainable(s)] for _, s in batch.segments()]
        return torch.cat(scores).detach()

    def publish(self, policy):
        pass

    def log(self, **values):
        pass


@pytest.fixture(scope="module")
def teacher_folder(tmp_path_factory):
    return saved(tiny_model(seed=5), tmp_path_factory.mktemp("teacher"))


@pytest.mark.parametrize("overrides", CASES)
def test_each_update_has_the_oracles_gradient(model_folder, teacher_folder, tmp_path, overrides):
    (tmp_path / "agent.py").touch()
    (tmp_path / "data.jsonl").write_text('{"prompt": "unused"}')
    (tmp_path / "run.toml").write_text(
        f"model = {{name = '{model_folder}', device = 'cpu'}}\nagent.path = 'agent.py'\ndata.train = 'data.jsonl'\n"
        "train = {steps = 1, lr = 3e-3, max_grad_norm = 1e9, micro_batch_tokens = 24}\n"
    )
    config = load_config(tmp_path / "run.toml", overrides.replace("TEACHER", teacher_folder).split())
    teacher = plain_model(teacher_folder)
    run = OneBatch(tmp_path, teacher)
    train(run, config)

    assert len(run.updates) == config.train.epochs * config.train.minibatches
    oracle = Oracle(config, run.batch, start=run.updates[0][0], teacher=teacher)
    for number, (weights, found) in enumerate(run.updates):
        expected = oracle.gradients(weights, minibatch=number % config.train.minibatches)
        largest = max(float(gradient.abs().max()) for gradient in expected.values())
        assert largest > 0
        torch.testing.assert_close(found, expected, atol=1e-4 * largest, rtol=0)
