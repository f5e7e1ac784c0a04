"""Sampled tokens a second on grouped prompts of mixed lengths: the built-in engine, `generate`, and vLLM's CPU build.

Each gets the same requests in float32 at temperature 1, with every reply held to its length. Each is warmed up on
other prompts, and the best of its settings and rounds counts; `generate` is slow, and gets one round for each batch
size. Run it from .venv-stack, which has vLLM.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from common import MODEL, ROOT, restart_tuned, sample_all

from instar_protocol.messages import Sampling

GROUPS, SAMPLES, ROUNDS = 8, 8, 2
VLLM = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "4",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))),
}


def workload(tokenizer, seed: int, groups: int) -> tuple[list[list[int]], list[int]]:
    """Prompts of 32 to 256 tokens, cut from the licence, and long-tailed replies of 4 to 64."""
    rng, text = np.random.default_rng(seed), tokenizer.encode(" ".join((ROOT / "LICENSE").read_text().split()))
    cuts = zip(rng.integers(len(text) - 256, size=groups), np.geomspace(32, 256, groups).astype(int), strict=True)
    prompts = [text[start : start + length] for start, length in cuts for _ in range(SAMPLES)]
    return prompts, rng.lognormal(np.log(20), 0.7, len(prompts)).clip(4, 64).astype(int).tolist()


def builtin(tokenizer):
    import torch

    from instar.engines.builtin.engine import BuiltinEngine
    from instar.models.loading import load_model

    model = load_model(MODEL, torch.float32, torch.device("cpu"))

    def sample(prompts, lengths):
        engine = BuiltinEngine(model, tokenizer)
        engine.version = 0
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
