"""On one GPU, with random weights in Qwen3's shapes: trainer, built-in engine, a push's proof, and LoRA's memory.

It downloads nothing. Name some of its parts as arguments to run only those.
"""

import asyncio
import gc
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import instar
from instar.engines.builtin.engine import BuiltinEngine
from instar.weights.proof import checksum
from instar.weights.sender import Sender
from instar.weights.shards import plan_buckets
from instar_protocol.messages import Generate, PushPlan, Sampling
from instar_services.config import load_config
from instar_services.launch.facts import Question
from instar_services.launch.memory import GIB, trainer_memory
from instar_services.launch.survey import survey

QWEN = {"vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 40960}
SMALL = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16}
SMALL |= {"tie_word_embeddings": True}
LARGE = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32}
TOKENIZER = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"word": 0}, "word")))
RANDOM = np.random.default_rng(0)


def random_model(shape: dict):
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **QWEN, **shape), dtype=torch.bfloat16)


def seconds(work) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def update(policy: instar.Policy, optimizer, sequences: int, tokens: int) -> None:
    """Two micro-batches of so many tokens, all of which train and none of which are shared, and AdamW's step."""
    length = tokens // sequences + 1
    trains, zeros = np.arange(length) > 0, np.zeros(length, np.float32)
    rows = RANDOM.integers(150_000, size=(2 * sequences, length), dtype=np.int32)
    segments = [instar.Segment(row, trains, zeros, zeros.astype(np.int32), zeros + 1) for row in rows]
    group = instar.Group("", "train", instar.Prompt(""), [instar.Episode("", 0, 0, "done", segments, [])])
    for part in policy.pack(instar.Batch(1, 0, [group], 8), max_tokens=tokens):
        policy.logprobs(part).mean().backward()
    policy.step(optimizer)


def trainer() -> None:
    policy = instar.Policy.wrap(random_model(SMALL), TOKENIZER, dtype="bfloat16", activation_checkpointing=True)
    optimizer = torch.optim.AdamW(policy.parameters(), 1e-6, fused=True)
    for sequences in (1, 8):
        times = [seconds(lambda count=sequences: update(policy, optimizer, count, 16384)) for _ in range(4)]
        print(
            f"Trainer, 16,384 tokens in {sequences} sequences: {2 * 16384 / statistics.median(times[1:]):,.0f} a second"
        )


def attention() -> None:
    def attend(length: int) -> None:
        states = torch.randn(1, 16, length, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        scaled_dot_product_attention(states, states, states, states.new_zeros(1, 1, length, length)).sum().backward()

    for cudnn in (True, False):
        torch.backends.cuda.enable_cudnn_sdp(cudnn)
        attend(300)
        new, again = (statistics.median(seconds(lambda n=n: attend(n)) for n in range(700, 740, 8)) for _ in range(2))
        print(
            f"Masked attention, cuDNN allowed {cudnn}: {new * 1e3:.1f} ms at a new length, {again * 1e3:.1f} ms again"
        )


def engine() -> None:
    model = random_model(SMALL).eval()
    prompts = RANDOM.integers(150_000, size=(8, 128), dtype=np.int32).repeat(8, 0)
    inputs = torch.tensor(prompts, device="cuda").long()
    settings = {"do_sample": True, "top_k": 0, "min_new_tokens": 64, "max_new_tokens": 64, "pad_token_id": 0}
    torch.backends.cuda.enable_cudnn_sdp(False)
    plain = min(seconds(lambda: model.generate(inputs, **settings)) for _ in range(2))

    async def sample(builtin: BuiltinEngine) -> float:
        await builtin.keep_loaded_weights()
        builtin._forward.forget(keep_running=False)

        async def read(seed: int) -> None:
            async for _ in builtin.generate(Generate("", prompts[seed], Sampling(64), seed)):
                pass

        started = time.perf_counter()
        await asyncio.gather(*map(read, range(64)))
        return time.perf_counter() - started

    def best_seconds(compiles: bool) -> float:
        builtin = BuiltinEngine(model, TOKENIZER, compiles=compiles)
        return min(asyncio.run(sample(builtin)) for _ in range(3))  # the first rounds record the CUDA graphs

    ours = best_seconds(compiles=False)
    print(f"With engine.compile, the built-in engine is {ours / best_seconds(compiles=True):.1f} times as fast")
    print(
        f"8 prompts x 8 replies of 64 tokens: built-in engine {4096 / ours:,.0f} a second, generate {4096 / plain:,.0f}"
    )


def proof() -> None:
    """One GPU allows only gloo. So the proof's seconds are the figure to set beside a faster network."""
    table = instar.Policy.wrap(random_model(SMALL), TOKENIZER, dtype="bfloat16").backbone.weights
    builtin, sender = BuiltinEngine(random_model(SMALL), TOKENIZER), Sender("127.0.0.1", torch.device("cuda", 0))
    layout = plan_buckets(specs := table.specs(torch.bfloat16))

    def push(version: int) -> None:
        plan = PushPlan(str(version), sender.offer(version, specs, 60), "group", "gloo", 2, {})
        with ThreadPoolExecutor() as threads:
            sending = threads.submit(sender.send, plan, map(table.gather, layout))
            asyncio.run(builtin.load_weights(plan, 1))
            sending.result()

    buckets = [table.gather(pieces) for pieces in layout]
    parts = [piece.view(bucket) for pieces, bucket in zip(layout, buckets, strict=True) for piece in pieces]
    whole = statistics.median(seconds(lambda version=version: push(version)) for version in range(5))
    sums = statistics.median(seconds(lambda: [checksum(each) for each in 2 * (buckets + parts)]) for _ in range(5))
    print(f"A push of {sum(map(len, buckets)) / 1e9:.1f} GB takes {whole:.3f} s, and its checksums {sums:.3f} s")


def lora() -> None:
    model = random_model(LARGE)
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        config = load_config(Path(__file__).parents[1] / "examples/maths/one_gpu.toml", [f"model.name={folder}"])
        tokens = config.train.micro_batch_tokens
        estimate = trainer_memory(config, survey(Question(config, "vllm", True)), tokens, on_gpu=True).peak
    adapters = instar.Lora(config.lora.rank, config.lora.alpha)
    policy = instar.Policy.wrap(model, TOKENIZER, dtype="bfloat16", activation_checkpointing=True, lora=adapters)
    optimizer = torch.optim.AdamW(policy.parameters(), 1e-6, fused=True)
    update(policy, optimizer, 4, tokens)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    rate = 2 * tokens / seconds(lambda: update(policy, optimizer, 4, tokens))
    peak, reserved = torch.cuda.max_memory_allocated() / GIB, torch.cuda.max_memory_reserved() / GIB
    print(f"LoRA on 8B: {rate:,.0f} tokens a second")
    print(f"Its peak is {peak:.1f} GiB, with {reserved:.1f} reserved. The estimate is {estimate / GIB:.1f}")


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for benchmark in (attention, trainer, engine, proof, lora):
        if benchmark.__name__ in (sys.argv[1:] or [benchmark.__name__]):
            benchmark()
            gc.collect()
