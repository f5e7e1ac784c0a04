"""A recipe's settings, the best model, and a model from a checkpoint."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from instar import InstarError
from instar.algorithms import kl_factor
from instar.run import evaluate
from instar_services.config import check_resume
from instar_services.launch.run_folder import claim
from instar_services.trainer.converting import export_model
from instar_services.trainer.update import Learner
from mixtures import moe
from tiny import batch_of, plain_logprobs, saved, segment, tiny_model


class Logged(dict):
    def log(self, **values):
        self.update(values)


def on_policy_batch(model):
    replies = [[3, 4, 5, 6], [3, 7, 8, 9], [3, 4, 10, 11]]
    return batch_of(*(segment(ids, [0, 1, 1, 1], plain_logprobs(model, ids).detach().numpy()) for ids in replies))


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_adams_settings_reach_the_optimizer(configure):
    for overrides, expected in {
        "": ((0.9, 0.999), 1e-8),
        "train.adam_betas=[0.8,0.95] train.adam_eps=1e-15": ((0.8, 0.95), 1e-15),
    }.items():
        [group] = Learner(None, configure(overrides)).optimizer.param_groups
        assert (group["betas"], group["eps"]) == expected


@pytest.mark.parametrize("loss", ["ppo_clip", "gspo", "cispo"])
def test_the_clipped_share_counts_the_tokens_whose_loss_the_clip_changed(configure, loss):
    tight = f"train.loss={loss} train.clip_low=1e-4 train.clip_high=1e-4 train.lr=1e-3"
    # In the first epoch every ratio is 1. In the second, six of nine tokens have an advantage. Two of those are the
    # same token with opposite signs, and PPO clips only the one that has moved its own way.
    clipped = 5 if loss == "ppo_clip" else 6
    for overrides, expected in {"train.epochs=1": 0, "train.epochs=2": clipped / 9 / 2}.items():
        Learner(logged := Logged(), configure(f"{tight} {overrides}")).learn(on_policy_batch(tiny_model()))
        assert logged["clipped_fraction"] == pytest.approx(expected)


def test_load_balancing_trains_also_where_no_episode_has_an_advantage(configure, tmp_path):
    config = configure(f"model.name={saved(moe(), tmp_path / 'moe')} train.load_balance_coef=1 train.gate=[0,1e9]")
    learner, batch, seen = Learner(logged := Logged(), config), on_policy_batch(moe()), []
    for episode in batch.episodes:
        episode.reward = 0
    for _ in range(10):
        learner.learn(batch)
        seen.append(logged["load_balance"])
    assert seen[-1] < 0.8 * seen[0]
    with pytest.raises(InstarError, match="no experts"):
        Learner(None, configure("train.load_balance_coef=1"))


def test_the_kl_factor_is_zieglers():
    assert [kl_factor(kl, 1.0, 100, 1000) for kl in (0, 1, 1.1, 9)] == pytest.approx([0.98, 1, 1.01, 1.02])
    assert kl_factor(0, 1.0, 10**6, 1000) == pytest.approx(0.8)


def test_the_kl_coefficient_adapts_and_a_resume_goes_on_with_it(cluster, configure):
    settings = "data.eval= train.kl_coef=0.1 train.kl_target=1e-3 train.kl_horizon=64"
    cluster.train(configure(f"{settings} train.steps=3"))
    lines = cluster.train(configure(f"{settings} train.steps=5"))
    assert [line["kl_coef"] for line in lines] == pytest.approx([0.1, 0.09, 0.099, 0.1089, 0.11979])
    with pytest.raises(InstarError, match=r"it ran with train\.kl_target"):
        check_resume(configure(), configure(settings), 5)


def test_the_best_model_stays_through_worse_ones_and_restarts(cluster, configure, monkeypatch, tmp_path, caplog):
    rewards = iter([0.1, 0.5, 0.5, 0.9, 0.3, 0.4, 0.1, 0.2, 0.0, -1.0])

    def scripted_metrics(_):
        reward = next(rewards)
        return {"eval_reward": reward, "eval_episodes": 1, "eval_failed_episodes": 3 if reward == 0.9 else 0}

    monkeypatch.setattr(evaluate, "eval_metrics", scripted_metrics)
    settings = (
        f"run.dir={cluster.folder} eval.every=1 eval.keep_best=true train.checkpoint_every=1 train.keep_checkpoints=9"
    )

    def train(more):
        with claim(config := configure(f"{settings} {more}")):
            cluster.train(config)
        record = json.loads((cluster.folder / "best" / "training.json").read_text())
        return record["step"], record["eval_reward"]

    assert train("train.steps=3") == train("train.steps=4") == (1, 0.5)
    export_model(cluster.folder, tmp_path / "first", 1, "float32")
    torch.testing.assert_close(weights(cluster.folder / "best"), weights(tmp_path / "first"), atol=0, rtol=0)

    for name in ("checkpoints", "final"):  # as after a crash before the first checkpoint
        shutil.rmtree(cluster.folder / name)
    assert train("train.steps=1") == (1, 0.5)

    assert train("train.steps=2 eval.temperature=0") == (1, 0.0) and "the evaluation has changed" in caplog.text
    [earlier] = cluster.folder.glob("best-*-step-1")
    torch.testing.assert_close(weights(earlier), weights(tmp_path / "first"))


@pytest.mark.parametrize("settings", ["", "lora.rank=2", "train.estimator=gae"])
def test_a_checkpoint_becomes_the_model_of_its_step(cluster, configure, tmp_path, settings):
    config = configure(f"run.dir={cluster.folder} data.eval= train.steps=2 train.checkpoint_every=1 {settings}")
    with claim(config):
        cluster.train(config)
    final = weights(cluster.folder / "final")

    export_model(cluster.folder, tmp_path / "last", None, "float32")
    torch.testing.assert_close(weights(tmp_path / "last"), final, atol=0, rtol=0)
    export_model(cluster.folder, tmp_path / "small", 2, "bfloat16")
    small = AutoModelForCausalLM.from_pretrained(tmp_path / "small", dtype="auto")
    name = "model.layers.0.mlp.up_proj.weight"
    assert weights(tmp_path / "small")[name].dtype == small.dtype == torch.bfloat16
    assert torch.equal(small.get_parameter(name), final[name].bfloat16())
    export_model(cluster.folder, tmp_path / "first", 1, "float32")
    assert not torch.equal(weights(tmp_path / "first")[name], final[name])

    with pytest.raises(InstarError, match="no checkpoint of step 7, only of 1, 2"):
        export_model(cluster.folder, tmp_path / "other", 7, "float32")
    with pytest.raises(InstarError, match="already exists"):
        export_model(cluster.folder, tmp_path / "last", 1, "float32")


def test_adapters_are_merged_only_into_the_model_that_they_were_trained_on(cluster, configure, tmp_path):
    base = saved(tiny_model(), tmp_path / "base")
    with claim(config := configure(f"run.dir={cluster.folder} model.name={base} lora.rank=2 data.eval= train.steps=1")):
        cluster.train(config)
    copy = shutil.copytree(base, tmp_path / "copy")
    saved(tiny_model(seed=1), base)
    with pytest.raises(InstarError, match="not the model on which the run trained"):
        export_model(cluster.folder, tmp_path / "out", None, "float32")
    export_model(cluster.folder, tmp_path / "out", None, "float32", [f"model.name={copy}"])
    torch.testing.assert_close(weights(tmp_path / "out"), weights(cluster.folder / "final"), atol=0, rtol=0)
