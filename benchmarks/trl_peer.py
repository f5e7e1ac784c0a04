"""Trains the addition task with TRL's GRPOTrainer, and prints its timings. addition_vs_trl.py starts this."""

import json
import sys
import tempfile
import time

from addition_task import CONFIG, EVAL_EVERY, GOAL, held_out_reward, is_correct

import instar


def train(settings: dict, to_goal: bool, launched: float, folder: str) -> dict:
    """`settings` are arguments of `GRPOConfig`, and two of ours: "borrows_kernels" and "compiles_vllm"."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    prompts = instar.read_prompts(CONFIG.data.train)
    rows = [{"prompt": [{"role": "user", "content": prompt.content}], "label": prompt.label} for prompt in prompts]
    result = {"seconds": [], "start": 0.0, "goal_step": None, "held_out": [], "gaps": []}
    borrows_kernels = settings.pop("borrows_kernels", False)
    compiles_vllm = settings.pop("compiles_vllm", False)

    def reward(completions, label, **_) -> list[float]:
        return [float(is_correct(c[0]["content"], answer)) for c, answer in zip(completions, label, strict=True)]

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__) -> None:
            result["start"] = time.time() - launched
            self.since = time.monotonic()

        def on_step_end(self, _, state, control, **__) -> None:
            result["seconds"].append(time.monotonic() - self.since)
            if to_goal and state.global_step % EVAL_EVERY == 0:
                result["held_out"].append(held_out_reward(trainer.model, trainer.processing_class))
                if result["held_out"][-1] >= GOAL:
                    result["goal_step"] = state.global_step
                    control.should_training_stop = True
            self.since = time.monotonic()

        def on_log(self, *_, logs, **__) -> None:
            if "sampling/sampling_logp_difference/mean" in logs:  # only with vLLM and its correction
                result["gaps"].append(logs["sampling/sampling_logp_difference/mean"])

    arguments = GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        model_init_kwargs={"dtype": "float32"},  # as Instar's trainer keeps them, also when it computes in bfloat16
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=CONFIG.train.lr,
        lr_scheduler_type="constant",
        max_grad_norm=CONFIG.train.max_grad_norm,
        beta=0.0,  # no reference model
        num_generations=CONFIG.rollout.samples_per_prompt,
        max_completion_length=CONFIG.rollout.max_new_tokens,
        temperature=CONFIG.rollout.temperature,
        save_strategy="no",
        report_to="none",
        logging_steps=1,
        **settings,
    )
    assert arguments.generation_batch_size == CONFIG.rollout.groups_per_step * CONFIG.rollout.samples_per_prompt
    if arguments.use_vllm:
        adapt_to_vllm_on_cpu("bfloat16" if arguments.bf16 else "float32", compiles_vllm, folder)
    trainer = GRPOTrainer(CONFIG.model.name, reward, arguments, Dataset.from_list(rows), callbacks=[Clock()])
    if borrows_kernels:
        from instar.models.linear import speed_up_linear_layers

        speed_up_linear_layers(trainer.model, trainer.model.device)
    trainer.train()
    return result


def adapt_to_vllm_on_cpu(dtype: str, compiles: bool, folder: str) -> None:
    """TRL writes into vLLM's weights, which on a CPU are packed away. So this reloads them, as vLLM provides for."""
    from functools import partial

    import torch
    from trl.generation import vllm_generation
    from vllm.config import set_current_vllm_config

    def sync_weights(self) -> None:
        worker = self.llm.llm_engine.model_executor.driver_worker
        with set_current_vllm_config(worker.vllm_config), torch.no_grad():
            worker.model_runner.reload_weights(weights_iterator=self._iter_named_params())
            head = worker.model_runner.model.lm_head  # which is tied, and would keep its old packed copy
            head.quant_method.process_weights_after_loading(head)
        self.llm.reset_prefix_cache()

    # With a group at hand, vLLM opens no port for its own.
    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=0, world_size=1)
    vllm_generation.VLLMGeneration.sync_weights = sync_weights
    # TRL has no setting for either.
    vllm_generation.LLM = partial(vllm_generation.LLM, dtype=dtype, enforce_eager=not compiles)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(f"\nresult {json.dumps(train(*json.loads(sys.argv[1]), scratch))}")
