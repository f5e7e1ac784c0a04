"""Sampled tokens a second on grouped prompts of mixed lengths: the built-in engine, `generate`, and vLLM's CPU build.

Each gets the same requests in float32 at temperature 1, with every reply held to its length. Each is warmed up on
other prompts, and the best of its settings and rounds counts; `generate` is slow, and gets one round for each batch
size. The last two rows have a random hybrid model, in batches and one request at a time. Run it from .venv-stack,
which has vLLM.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from common import MODEL, ROOT, VLLM, restart_tuned, sample_all

from instar_protocol.messages import Sampling

GROUPS, SAMPLES, ROUNDS = 8, 8, 2


def workload(tokenizer, seed: int, groups: int) -> tuple[list[list[int]], list[int]]:
    """Prompts of 32 to 256 tokens, cut from the licence, and long-tailed replies of 4 to 64."""
    rng, text = np.random.default_rng(seed), tokenizer.encode(" ".join((ROOT / "LICENSE").read_text().split()))
    cuts = zip(rng.integers(len(text) - 256, size=groups), np.geomspace(32, 256, groups).astype(int), strict=True)
    prompts = [text[start : start + length] for start, length in cuts for _ in range(SAMPLES)]
    return prompts, rng.lognormal(np.log(20), 0.7, len(prompts)).clip(4, 64).astype(int).tolist()


def builtin(tokenizer, **settings):
    import torch

    from instar.models.loading import load_model

    return on_builtin_engine(load_model(MODEL, torch.float32, torch.device("cpu")), tokenizer, settings)


def hybrid(tokenizer, **settings):
    """Eight layers of Qwen3.5, of which six are recurrent, at the width of SmolLM2-135M."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": len(tokenizer), "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "linear_num_key_heads": 4, "linear_num_value_heads": 4}
    config = AutoConfig.for_model("qwen3_5_text", **sizes, **heads)
    return on_builtin_engine(AutoModelForCausalLM.from_config(config).eval(), tokenizer, settings)


def on_builtin_engine(model, tokenizer, settings: dict):
    from instar.engines.builtin.engine import BuiltinEngine

    engine = BuiltinEngine(model, tokenizer, **settings)
    engine.version = 0

    def sample(prompts, lengths):
        engine._forward.forget(keep_running=False)  # or a round would find the last one's prompts in the cache
        return [*map(len, sample_all(engine, prompts, [*map(Sampling, lengths)]))]

    return sample


def generate(tokenizer, batch: int):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def sample(prompts, lengths):
        for start in range(0, len(prompts), batch):  # they are sorted by length
            rows = {"input_ids": prompts[start : start + batch]}
            inputs = tokenizer.pad(rows, padding_side="left", return_tensors="pt")
            longest = max(lengths[start : start + batch])
            model.generate(**inputs, do_sample=True, top_k=0, min_new_tokens=longest, max_new_tokens=longest)
        return lengths

    return sample


def vllm(tokenizer, **settings):
    from vllm import LLM, SamplingParams

    llm = LLM(MODEL, dtype="float32", max_model_len=512, enable_prefix_caching=True, **settings)

    def sample(prompts, lengths):
        llm.reset_prefix_cache()
        wanted = [SamplingParams(max_tokens=n, ignore_eos=True, logprobs=0, detokenize=False) for n in lengths]
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], wanted, use_tqdm=False)
        return [len(output.outputs[0].token_ids) for output in outputs]

    return sample


CONTENDERS = [
    (builtin, {}),
    *((generate, {"batch": size}) for size in (8, 16, 64)),
    (vllm, {"enforce_eager": True, "block_size": 32}),
    (vllm, {"enforce_eager": False, "block_size": 32}),
    (builtin, {}),  # again, to show the machine's drift
    (builtin, {"compiles": True}),
    (hybrid, {}),
    (hybrid, {"max_batch": 1}),
]


def measure(index: int) -> float:
    from transformers import AutoTokenizer

    (load, settings), tokenizer = CONTENDERS[index], AutoTokenizer.from_pretrained(MODEL)
    sample, rates = load(tokenizer, **settings), []
    sample(*workload(tokenizer, 1, 1))
    prompts, lengths = workload(tokenizer, 0, GROUPS)
    for _ in range(1 if load is generate else ROUNDS):
        started = time.monotonic()
        assert sample(prompts, lengths) == lengths
        rates.append(sum(lengths) / (time.monotonic() - started))
    return max(rates)


def main() -> None:
    restart_tuned()
    if sys.argv[1:]:
        print(f"\nrate {measure(int(sys.argv[1]))}")
        return
    best: dict[str, float] = {}
    for index, (load, settings) in enumerate(CONTENDERS):
        command = [sys.executable, str(Path(__file__)), str(index)]
        done = subprocess.run(command, env=VLLM | os.environ, capture_output=True, text=True, timeout=3600)
        if done.returncode:
            sys.exit(f"{load.__name__} {settings} failed:\n{done.stderr[-2000:]}")
        rate = float(done.stdout.rpartition("\nrate ")[2].split()[0])
        best[load.__name__] = max(rate, best.get(load.__name__, 0))
        print(f"{load.__name__} {settings or ''}: {rate:.1f} tokens a second")
    for peer in ("generate", "vllm"):
        print(f"The built-in engine is {best['builtin'] / best[peer]:.2f} times as fast as {peer}")


if __name__ == "__main__":
    main()
