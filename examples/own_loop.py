"""A complete trainer, with checkpoint and resume. Run it in either way:

instar run CONFIG.toml train.loop=own_loop.py    (on train.ranks ranks)
python own_loop.py CONFIG.toml [key=value ...]   (starts the services itself)
"""

import math
import sys

import torch

import instar
from instar.algorithms import grpo, policy_loss

run = instar.launch(*sys.argv[1:]) if len(sys.argv) > 1 else instar.connect()
with run:
    model = run.config.model
    data = run.config.data
    rollout = run.config.rollout
    train = run.config.train

    policy = instar.Policy.load(
        model.name,
        dtype=model.dtype,
        device=model.device,
        lora=instar.Lora(**vars(run.config.lora)) if run.config.lora.rank else None,
        processor_args=model.processor_args,
        template_args=model.template_args,
        chat_template=model.chat_template,
    )
    optimizer = torch.optim.AdamW(policy.parameters(), lr=train.lr, weight_decay=0, fused=True)
    sampling = instar.SamplingParams(rollout.max_new_tokens, rollout.temperature, stop=rollout.stop)

    run.resume(policy, optimizer, checkpoint_every=train.checkpoint_every)
    run.publish(policy)  # the engines need weights before they can sample
    for batch in run.batches(
        instar.read_prompts(data.train, data.prompt_key, data.label_key),
        groups=rollout.groups_per_step,
        samples=rollout.samples_per_prompt,
        ahead=rollout.ahead,
        steps=train.steps,
        sampling=sampling,
        max_length=rollout.max_length,
    ):
        advantages = grpo(batch.rewards, batch.group_ids)  # [episodes]
        for micro_batch in policy.pack(batch, keep=advantages != 0, max_tokens=train.micro_batch_tokens):
            policy_loss(policy.logprobs(micro_batch), micro_batch, advantages).backward()
        grad_norm = policy.step(optimizer, train.max_grad_norm)
        run.log(grad_norm=grad_norm)
        if math.isfinite(grad_norm):  # else the optimizer's step was skipped
            run.publish(policy)

    if data.eval:
        held_out = instar.read_prompts(data.eval, data.prompt_key, data.label_key)
        run.evaluate(held_out, sampling=sampling, max_length=rollout.max_length)
    policy.save(run.dir / "final", replace=True)
