"""TRL's trainers sample a batch from a tiny model. Our functions must give their advantages and gradients."""

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

from instar import Policy, algorithms
from tiny import batch_of, segment, tiny_model, tiny_tokenizer

REWARDS, GROUPS = [1.0, 0.0, 0.25, 0.0, 2.0, 2.0, 0.0, 1.0], torch.arange(8) // 4


def sampled(folder, kind=GRPOTrainer, config=GRPOConfig, **settings):
    def reward(**_):
        return REWARDS

    sizes = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 6}
    arguments = config(
        str(folder),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        **sizes,
        **{"beta": 0.0} | settings,
    )
    rows, tokenizer = ([{"prompt": text} for text in ("what is", "the number") for _ in range(4)], tiny_tokenizer())
    tokenizer.pad_token = tokenizer.bos_token
    trainer = kind(tiny_model(), reward, arguments, Dataset.from_list(rows), processing_class=tokenizer)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    return trainer, trainer._generate_and_score_completions(rows)


@pytest.mark.parametrize(
    ("estimator", "settings"),
    [
        ("grpo", {"scale_rewards": "group"}),
        ("dr_grpo", {"scale_rewards": "none"}),
        ("rloo", {"kind": RLOOTrainer, "config": RLOOConfig}),
    ],
)
def test_advantages(tmp_path, estimator, settings):
    theirs = sampled(tmp_path, **settings)[1]["advantages"]
    ours = getattr(algorithms, estimator)(torch.tensor(REWARDS), GROUPS)
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)  # TRL adds 1e-4 to a deviation


def clip(now, old, advantages, micro_batch, _):
    return algorithms.ppo_clip(now.logprobs, old, advantages, low=0.2, high=0.28)


CASES = {
    "clip, token mean": ({"loss_type": "dapo"}, lambda *a: algorithms.token_mean(clip(*a), a[3])),
    "clip, sequence mean": ({"loss_type": "grpo"}, lambda *a: algorithms.sequence_mean(clip(*a), a[3])),
    "dual clip": (
        {"loss_type": "dapo", "delta": 1.5},
        lambda now, old, a, micro_batch, _: algorithms.token_mean(
            algorithms.ppo_clip(now.logprobs, old, a, high=0.28, dual=1.5), micro_batch
        ),
    ),
    "gspo": (
        {"loss_type": "grpo", "importance_sampling_level": "sequence"},
        lambda now, old, a, micro_batch, _: algorithms.sequence_mean(
            algorithms.gspo(now.logprobs, old, a, micro_batch.sequence_ids, low=0.2, high=0.28), micro_batch
        ),
    ),
    "cispo": (
        {"loss_type": "cispo", "epsilon_high": 1.28},
        lambda now, old, a, micro_batch, _: algorithms.token_mean(
            algorithms.cispo(now.logprobs, old, a, high=0.28), micro_batch
        ),
    ),
    "k3": (
        {"loss_type": "dapo", "use_bias_correction_kl": True},
        lambda *a: algorithms.token_mean(clip(*a) + 0.3 * algorithms.kl_penalty(a[0].logprobs, a[1], a[4]), a[3]),
    ),
    "entropy": (
        {"loss_type": "dapo", "entropy_coef": 0.1},
        lambda *a: algorithms.token_mean(clip(*a) - 0.1 * a[0].entropy, a[3]),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_losses_and_their_gradients(tmp_path, case):
    settings, our_loss = CASES[case]
    trainer, inputs = sampled(tmp_path, **{"epsilon": 0.2, "epsilon_high": 0.28} | settings)
    mask = inputs["completion_mask"] = torch.arange(6) < torch.tensor([6, 2, 3, 6, 1, 5, 6, 4])[:, None]
    inputs |= {"completion_mask": mask.long(), "num_items_in_batch": mask.sum()}
    prompts = [ids[real.bool()].tolist() for ids, real in zip(inputs["prompt_ids"], inputs["prompt_mask"], strict=True)]
    replies = [ids[real].tolist() for ids, real in zip(inputs["completion_ids"], mask, strict=True)]
    batch = batch_of(*(segment(p + r, [0] * len(p) + [1] * len(r)) for p, r in zip(prompts, replies, strict=True)))

    policy = Policy.wrap(tiny_model(), tiny_tokenizer())
    old, reference = policy.score(batch).logprobs + 0.5 * torch.randn(2, int(mask.sum()))
    for name, values in {"old_per_token_logps": old, "ref_per_token_logps": reference}.items():
        inputs[name] = torch.zeros(mask.shape).masked_scatter(mask, values)
    trainer.beta = 0.3 * (case == "k3")
    (theirs := trainer._compute_loss(trainer.model, inputs)).backward()

    ours = 0
    for micro_batch in policy.pack(batch, max_tokens=12):
        index, advantages = micro_batch.token_index, inputs["advantages"][micro_batch.episode_ids]
        loss = our_loss(
            policy.forward(micro_batch, entropy=True), old[index], advantages, micro_batch, reference[index]
        )
        loss.backward()
        ours += loss.item()
    assert ours == pytest.approx(theirs.item(), abs=1e-4)
    gradients = [[parameter.grad for parameter in model.parameters()] for model in (policy.model, trainer.model)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
