"""The addition task's settings and its held-out reward, for both sides of addition_vs_trl.py."""

import gc
import runpy
import statistics

from common import ADDITION, sample_all

import instar
from instar_protocol.messages import Sampling
from instar_services.config import load_config

GOAL = 0.5
EVAL_EVERY = 2  # steps
CONFIG = load_config(ADDITION)
is_correct = runpy.run_path(CONFIG.agent.path)["is_correct"]


def held_out_reward(model, tokenizer) -> float:
    from instar.engines.builtin.engine import BuiltinEngine
    from instar.models.loading import load_model

    gc.collect()  # the last call's model, which is part of a cycle
    plain = load_model(CONFIG.model.name, model.dtype, model.device)  # TRL patches its model's forward
    plain.load_state_dict(model.state_dict())
    engine = BuiltinEngine(plain, tokenizer)
    engine.version, prompts = 0, instar.read_prompts(CONFIG.data.eval)
    chats = [[{"role": "user", "content": prompt.content}] for prompt in prompts]
    contexts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    sampling = Sampling(CONFIG.rollout.max_new_tokens, stop_token_ids=[tokenizer.eos_token_id])
    replies = tokenizer.batch_decode(sample_all(engine, contexts, [sampling] * len(prompts)), skip_special_tokens=True)
    return statistics.fmean(is_correct(reply, prompt.label) for reply, prompt in zip(replies, prompts, strict=True))
