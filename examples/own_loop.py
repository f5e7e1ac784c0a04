"""A complete trainer, with checkpoint and resume.

instar run CONFIG.toml train.loop=own_loop.py    (on train.ranks ranks)
python own_loop.py CONFIG.toml [key=value ...]   (starts the services itself)
"""

import math
import sys

import torch

import instar
from instar.algorithms import grpo, policy_loss

with instar.launch(*sys.argv[1:]) if sys.argv[1:] else instar.connect() as run:
    model, data, rollout, train = run.config.model, run.config.data, run.config.rollout, run.config.train
    lora = instar.Lora(**vars(run.config.lora)) if run.config.lora.rank else None
    formats = {"processor_args": model.processor_args, "template_args": model.template_args}
    policy = instar.Policy.load(model.name, dtype=model.dtype, device=model.device, lora=lora, **formats)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=train.lr, weight_decay=0, fused=True)
    sampling = instar.SamplingParams(rollout.max_new_tokens, rollout.temperature, stop=rollout.stop)
    columns = data.prompt_key, data.label_key

    run.resume(policy, optimizer, checkpoint_every=train.checkpoint_every)
    run.publish(policy)
    for batch in run.batches(
        instar.read_prompts(data.train, *columns),
        groups=rollout.groups_per_step,
        samples=rollout.samples_per_prompt,
        ahead=rollout.ahead,
        steps=train.steps,
        sampling=sampling,
        max_length=rollout.max_length,
    ):
        advantages = grpo(batch.rewards, batch.group_ids)
        for part in policy.pack(batch, advantages != 0, max_tokens=train.micro_batch_tokens):
            policy_loss(policy.logprobs(part), part, advantages).backward()
        norm = policy.step(optimizer, train.max_grad_norm)
        run.log(grad_norm=norm)
        if math.isfinite(norm):
            run.publish(policy)

    if data.eval:
        run.evaluate(instar.read_prompts(data.eval, *columns), sampling=sampling, max_length=rollout.max_length)
    policy.save(run.dir / "final", replace=True)
