"""The policy and the optimizer that a config asks for."""

import torch

import instar
from instar_services.config import Config


def load_policy(config: Config, frozen: bool = False) -> instar.Policy:
    """Loads `model.name` for training. A `frozen` copy is the KL term's reference, and has no value head."""
    train = config.train
    lora = config.lora
    policy = instar.Policy.load(
        config.model.name,
        dtype=config.model.dtype,
        device=config.model.device,
        loader=train.loader,
        activation_checkpointing=train.activation_checkpointing,
        tensor_parallel=train.tensor_parallel,
        expert_parallel=train.expert_parallel,
        context_parallel=train.context_parallel,
        lora=instar.Lora(lora.rank, lora.alpha, lora.targets) if lora.rank else None,
        value_head=train.estimator == "gae" and not frozen,
        processor_args=config.model.processor_args,
        template_args=config.model.template_args,
        chat_template=config.model.chat_template,
    )
    if train.steps and not train.loop:  # now, and not after a warm start and the first evaluation
        policy.check_length(config.rollout.max_length)
    if train.load_balance_coef:
        policy.check_load_balance()
    if train.freeze_router:
        policy.freeze_router()
    if train.freeze_vision:
        policy.freeze_vision()
    return policy


def make_optimizer(policy: instar.Policy, config: Config, lr: float) -> torch.optim.Optimizer:
    """Returns AdamW. Each parameter group keeps its rate as `peak_lr`, for the schedule to scale."""
    train = config.train
    value_head = policy.value_head
    groups = [{"params": [p for p in policy.parameters() if p is not value_head], "peak_lr": lr}]
    if value_head is not None:
        groups.append({"params": [value_head], "peak_lr": train.value_lr})
    adamw = instar.OffloadedAdamW if train.offload_optimizer else torch.optim.AdamW
    return adamw(groups, lr, betas=train.adam_betas, eps=train.adam_eps, weight_decay=train.weight_decay, fused=True)
