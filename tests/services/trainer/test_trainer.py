"""The stock trainer's settings, and resuming, against all the services."""

import contextlib
import json
import os
import random
import resource
import shutil
import signal
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from cluster import Letters
from instar import InstarError, Lora, Policy, Prompt, SamplingParams
from instar.data.user_files import load_function
from instar.records import run_files
from instar.run.metrics import eval_metrics
from instar_protocol.messages import Episode, Group
from instar_services.trainer import update
from loops import PROMPTS, SHORT, learn, metrics_of, rows_of
from tiny import batch_of, plain_logprobs, saved, segment, tiny_model, tiny_tokenizer

CHANGES = Path(__file__).parents[3] / "examples" / "changes"


@pytest.mark.parametrize(
    "overrides",
    [
        "train.estimator=rloo train.per_turn=true train.gamma=0.5 train.loss=cispo train.minibatches=2",
        "train.estimator=gae train.gae_lambda=0.9 train.value_lr=0.02 train.value_coef=0.1 train.steps=20",
        "train.loss=gspo train.aggregation=sequence_mean train.epochs=2 train.entropy_coef=1e-3 train.kl_coef=1e-3",
        "lora.rank=8 train.lr=2e-2 train.kl_coef=1e-3 train.warmup_steps=2 train.lr_decay=cosine train.steps=20",
        f"train.estimator={CHANGES}/estimator.py:above_median rollout.filter=varied_scores",
    ],
    ids=["per turn", "gae", "gspo", "lora", "own estimator"],
)
def test_each_way_to_train_raises_the_reward(cluster, configure, overrides):
    first, *steps, last = cluster.train(configure(overrides))
    assert last["eval_reward"] > first["eval_reward"] + 0.1
    if "kl_coef" in overrides:  # the reference stays where the policy started
        assert steps[0]["kl"] < 0.2 * steps[-1]["kl"]
    if "gae" in overrides:
        assert steps[-1]["value_loss"] < 0.75 * steps[0]["value_loss"]


def test_epochs_and_minibatches_leave_the_gradient_of_one_update_alone(configure):
    class Quiet:
        def log(self, **values):
            pass

    batch = batch_of(*(segment([3, n, 5, 6][: n - 2], [0, 1, 1, 1][: n - 2], logprobs=-5.8) for n in (4, 5, 6, 6)))
    batch.groups = [Group(str(n), "train", Prompt(""), batch.episodes[n : n + 2]) for n in (0, 2)]
    gradients = []
    for overrides in ("", "train.minibatches=2 train.epochs=3 train.loss=cispo"):
        stock, seen = (
            update.Learner(Quiet(), configure(f"train.gate=[0,1e9] train.max_grad_norm=1e9 {overrides}")),
            [],
        )
        stock.optimizer.step = lambda p=stock.policy.model.model.norm.weight, seen=seen: seen.append(p.grad.clone())
        stock.learn(batch)
        gradients.append(torch.stack(seen).mean(0))
    assert gradients[0].any()
    torch.testing.assert_close(*gradients)


def test_distillation_lowers_the_reverse_kl_and_the_teacher_scores_as_transformers(cluster, configure, tmp_path):
    teacher = tiny_model(seed=5)
    config = configure(f"train.estimator=on_policy_distill frozen.model={saved(teacher, tmp_path / 'teacher')}")
    first, *_, last = cluster.train(config)
    assert last["eval_reverse_kl"] < 0.8 * first["eval_reverse_kl"]
    with cluster.connect(dir=tmp_path / "again") as run:
        run.publish(Policy.wrap(tiny_model(), tiny_tokenizer()))
        batch = next(run.batches(PROMPTS, **SHORT))
        expected = [plain_logprobs(teacher, s.token_ids)[s.loss_mask.tolist()] for _, s in batch.segments()]
        torch.testing.assert_close(run.teacher_logprobs(batch), torch.cat(expected), atol=1e-4, rtol=0)


def test_a_teacher_that_equals_the_student_has_nothing_to_teach_under_a_cut(cluster, configure, model_folder):
    settings = f"train.estimator=on_policy_distill frozen.model={model_folder} rollout.top_p=0.5 train.steps=1"
    (step,) = cluster.train(configure(f"{settings} data.eval="))
    assert abs(step["reverse_kl"]) < 1e-4 and step["logprob_gap"] < 1e-4


def test_a_teacher_with_another_tokenizer_is_refused(cluster, configure, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["other"])
    teacher = saved(tiny_model(), tmp_path / "teacher", tokenizer)
    with pytest.raises(InstarError, match="another tokenizer"):
        cluster.train(configure(f"train.estimator=on_policy_distill frozen.model={teacher}"))


def test_a_warm_start_learns_the_given_replies(cluster, configure, tmp_path):
    turns = [{"role": "user", "content": "what is 1"}, {"role": "assistant", "content": "the answer"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": turns}))
    lines = cluster.train(
        configure(f"sft.data={tmp_path}/chats.jsonl sft.epochs=30 sft.lr=1e-2 train.steps=0 data.eval=")
    )
    assert lines[-1]["sft_loss"] < 0.2 < 4 < lines[0]["sft_loss"]
    tokenizer, model = tiny_tokenizer(), AutoModelForCausalLM.from_pretrained(cluster.folder / "final")
    inputs = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**inputs, max_new_tokens=9)[0]).endswith("\nthe answer<|im_end|>")


def test_lora_saves_a_merged_model_and_an_adapter_and_keeps_its_base(tmp_path):
    policy, batch = (
        Policy.wrap(tiny_model(), tiny_tokenizer(), lora=Lora(2, 4, ["q_proj"])),
        batch_of(segment([3, 4, 5], [0, 1, 1])),
    )
    assert len(policy.parameters()) == 4
    for parameter in policy.parameters():
        parameter.data.normal_(std=0.3)
    base, adapted = policy.score(batch, base=True).logprobs, policy.score(batch).logprobs
    torch.testing.assert_close(base, plain_logprobs(tiny_model(), [3, 4, 5])[1:])
    assert not torch.allclose(base, adapted, atol=0.01)
    policy.save(tmp_path / "final")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    for model in (merged, peft.PeftModel.from_pretrained(tiny_model(), tmp_path / "final" / "adapter")):
        torch.testing.assert_close(plain_logprobs(model, [3, 4, 5])[1:], adapted, atol=1e-4, rtol=0)
    with pytest.raises(InstarError, match="linear layers are down_proj"):
        Policy.wrap(tiny_model(), tiny_tokenizer(), lora=Lora(targets=["query"]))


@pytest.mark.parametrize("overrides", ["", "lora.rank=2 train.estimator=gae"])
def test_a_resumed_run_ends_with_the_weights_of_one_that_never_stopped(cluster, configure, overrides):
    config = configure(f"train.steps=5 train.checkpoint_every=2 train.lr=1e-3 train.lr_decay=linear {overrides}")
    lines, whole = cluster.train(config), load_file(cluster.folder / "final" / "model.safetensors")
    assert [path.name for path in run_files.checkpoints(cluster.folder)] == ["step-4", "step-5"]
    shutil.rmtree(cluster.folder / "checkpoints" / "step-5")
    again = cluster.train(config)
    assert [(line["step"], line.get("reward")) for line in again] == [
        (line["step"], line.get("reward")) for line in lines
    ]
    torch.testing.assert_close(load_file(cluster.folder / "final" / "model.safetensors"), whole, atol=1e-5, rtol=0)


def test_after_a_restart_every_prompt_trains_exactly_once(cluster):
    cluster.start(Letters)
    rates, draws = [], []
    for last in (3, 8):
        policy = Policy.wrap(tiny_model(), tiny_tokenizer())
        optimizer = torch.optim.SGD(policy.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))
        with contextlib.suppress(KeyboardInterrupt), cluster.connect() as run:
            assert run.resume(policy, optimizer, scheduler, checkpoint_every=2) == (0 if last == 3 else 2)
            run.publish(policy)
            for batch in run.batches(PROMPTS[:8], **SHORT | {"groups": 1}, ahead=3, steps=8):
                rates.append(0.01 / optimizer.param_groups[0]["lr"])
                draws.append((random.random(), torch.rand(1).item()))
                learn(policy, batch, optimizer)
                scheduler.step()
                run.publish(policy)
                if batch.step == last == 3:
                    raise KeyboardInterrupt
    assert rates == pytest.approx([1, 2, 3, 3, 4, 5, 6, 7, 8]) and draws[2] == draws[3]
    assert [line["step"] for line in metrics_of(cluster)] == [*range(1, 9)]
    assert sorted(row["label"] for row in rows_of(cluster) if row["trained_step"]) == sorted([*range(8)] * 4)

    with cluster.connect() as run, pytest.raises(InstarError, match="other prompts"):
        run.resume(policy, optimizer, scheduler)
        run.publish(policy)
        next(run.batches(PROMPTS, **SHORT))
    with cluster.connect() as run, pytest.raises(InstarError, match="already holds 8 steps"):
        run.publish(policy)


def test_filtered_groups_are_replaced_and_a_filter_that_drops_all_is_an_error(cluster):
    cluster.start(Letters)
    with cluster.connect() as run:
        run.publish(Policy.wrap(tiny_model(), tiny_tokenizer()))
        batches = list(run.batches(PROMPTS, **SHORT, steps=3, keep=lambda group: group.prompt.label % 2))
        assert [group.prompt.label % 2 for batch in batches for group in batch.groups] == [1] * 6
        assert sum(line["dropped_groups"] for line in metrics_of(cluster)) > 0
        with pytest.raises(InstarError, match="dropped 256 groups"):
            next(run.batches(PROMPTS, groups=8, samples=1, sampling=SamplingParams(1), keep=lambda group: False))


def test_the_documented_stage_and_rollout_scheme(cluster):
    distinct, scheme = (
        load_function(f"{CHANGES}/{name}") for name in ("stage.py:distinct", "scheme.py:more_for_hard_prompts")
    )
    assert all(len(path.read_text().splitlines()) < 20 for path in CHANGES.glob("*.py"))
    cluster.start(Letters)
    with cluster.connect() as run:
        run.publish(Policy.wrap(tiny_model(), tiny_tokenizer()))
        cold = SamplingParams(1, temperature=0.01)
        (batch,) = distinct(run.batches(PROMPTS, groups=2, samples=4, sampling=cold, steps=1))
        assert batch.group_ids.tolist() == [0, 1]
        batches = scheme(run, PROMPTS[:1], groups=1, samples=2, ahead=0, steps=3, sampling=SamplingParams(30))
        assert [len(batch.episodes) for batch in batches] == [2, 8]


def test_pass_at_k_is_the_chance_of_a_success_among_k():
    def group(*scores):
        return Group("t", "eval", Prompt(""), [Episode("e", score, score, "done", [], []) for score in scores])

    figures = eval_metrics([group(1, 0, 0, 0), group(0, 0, 0, 0)])
    assert [figures[f"eval_pass@{k}"] for k in (1, 2, 4)] == [0.125, 0.25, 0.5]


def test_two_phases_over_iterators_resume_after_sigterm_has_saved(cluster):
    cluster.start(Letters)
    for stop_at in (5, None):
        policy = Policy.wrap(tiny_model(), tiny_tokenizer())
        with contextlib.suppress(SystemExit), cluster.connect() as run:
            run.resume(policy, torch.optim.SGD(policy.parameters(), lr=0), checkpoint_every=100)
            run.publish(policy)
            for prompts, steps in [(PROMPTS[:2], 2), (PROMPTS[2:8], 99)]:
                for batch in run.batches(iter(prompts), **SHORT | {"groups": 1}, steps=steps):
                    if batch.step == stop_at:
                        os.kill(os.getpid(), signal.SIGTERM)
        assert run_files.checkpoints(cluster.folder)[-1].name == f"step-{stop_at or 8}"
    assert sorted(row["label"] for row in rows_of(cluster) if row["trained_step"]) == sorted([*range(8)] * 4)


def test_a_save_that_fails_midway_says_so_and_leaves_the_one_checkpoint_whole(cluster):
    cluster.start(Letters)
    policy, limits = Policy.wrap(tiny_model(), tiny_tokenizer()), resource.getrlimit(resource.RLIMIT_FSIZE)
    optimizer = torch.optim.AdamW(policy.parameters())
    try:
        with pytest.raises(InstarError, match=r"cannot write .*step-2.* too large"), cluster.connect() as run:
            run.resume(policy, optimizer, checkpoint_every=1, keep=1)
            run.publish(policy)
            for batch in run.batches(PROMPTS, **SHORT):
                learn(policy, batch, optimizer)
                if batch.step == 2:
                    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in (cluster.folder / "checkpoints").iterdir()] == ["step-1"]
    with cluster.connect() as run:
        assert run.resume(policy, optimizer) == 1
        with pytest.raises(InstarError, match="already has a live trainer"):
            cluster.connect()


@pytest.mark.parametrize(
    ("key", "code", "words"),
    [("loss", "(-rest[1] * first).mean()", "for each token"), ("estimator", "first / 0", "not finite")],
)
def test_a_users_function_that_would_spoil_the_gradient_is_refused(configure, tmp_path, key, code, words):
    (tmp_path / "mine.py").write_text(f"def mine(first, *rest): return {code}")
    stock = update.Learner(None, configure(f"train.{key}={tmp_path}/mine.py:mine"))
    with pytest.raises(InstarError, match=words):
        stock.learn(batch_of(segment([3, 4], [0, 1]), segment([3, 5], [0, 1])))


def test_sigterm_saves_even_if_the_other_services_have_gone(cluster):
    cluster.start(Letters)
    policy = Policy.wrap(tiny_model(), tiny_tokenizer())
    with pytest.raises(SystemExit), cluster.connect() as run:
        run.resume(policy, optimizer := torch.optim.SGD(policy.parameters(), lr=0.01))
        run.publish(policy)
        for batch in run.batches(PROMPTS, **SHORT):
            learn(policy, batch, optimizer)
            if batch.step == 2:
                for name in list(cluster.actors):
                    cluster.kill(name)
                os.kill(os.getpid(), signal.SIGTERM)
            run.publish(policy)
    assert [path.name for path in run_files.checkpoints(cluster.folder)] == ["step-2"]
