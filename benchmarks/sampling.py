"""What each kind of sampling costs in the engines, in the trainer and on the bus, and plain sampling against a commit.

    .venv-stack/bin/python benchmarks/sampling.py [COMMIT]

Each kind gets the same 4 prompts with 8 replies of 32 tokens. The kinds take turns, and the best round of each counts.
The commit runs the plain kind alone, once before this tree and once after it. By default it is the last that had no
other kind.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import MODEL, ROOT, VLLM, restart_tuned

from instar_protocol import messages
from instar_protocol.codec import encode
from instar_protocol.messages import Episode, Generate, Group, Prompt, Sampling, Segment, Tokens, Turn

GROUPS, SAMPLES, REPLY_TOKENS, ROUNDS = 4, 8, 32, 3
PLAIN_COMMIT = "7047bda"
PERSON = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
PEOPLE = {"type": "array", "items": PERSON | {"required": ["name", "age"]}, "minItems": 100}  # so that no reply ends
GRAMMAR = {"grammar": f"start: %json {json.dumps(PEOPLE)}", "stop_token_ids": [2]}
KINDS = {
    "plain": {},
    "top_k 20": {"top_k": 20},
    "top_p 0.9": {"top_p": 0.9},
    "min_p 0.05": {"min_p": 0.05},
    "bias and penalties": {"logit_bias": {7: 1.0}, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
    "JSON schema": GRAMMAR,
    "JSON schema, top_p 0.9": GRAMMAR | {"top_p": 0.9},
}
TOPICS = ["a lighthouse keeper", "a chess club", "two rival bakers", "a crew on Mars"]


def requests_of(tokenizer, settings: dict) -> list[Generate]:
    sampling = Sampling(REPLY_TOKENS, **settings)
    requests = []
    for topic in TOPICS[:GROUPS]:
        chat = [{"role": "user", "content": f"Invent the people of a story about {topic}."}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        token_ids = np.array(tokenizer.encode(text), np.int32)
        requests += [Generate("", token_ids, sampling, len(requests) + seed) for seed in range(SAMPLES)]
    return requests


async def sample(engine, request: Generate) -> Tokens:
    reply = Tokens("", 0)
    async for chunk in engine.generate(request):
        reply.extend(chunk)
    assert len(reply.token_ids) == REPLY_TOKENS
    return reply


def group_of(requests: list[Generate], replies: list[Tokens], is_plain: bool) -> Group:
    episodes = []
    for request, reply in zip(requests, replies, strict=True):
        start = len(request.token_ids)
        token_ids = np.concatenate([request.token_ids, reply.token_ids]).astype(np.int32)
        mask = np.arange(len(token_ids)) >= start
        logprobs = np.concatenate([np.zeros(start), reply.logprobs]).astype(np.float32)
        segment = Segment(token_ids, mask, logprobs, mask.astype(np.int32) - 1, mask.astype(np.float32))
        if not is_plain:
            segment.shaped = [messages.ShapedReply(start, len(token_ids), request.sampling, reply.supports)]
        episodes.append(Episode("", 0.0, 0.0, "done", [segment], [Turn(0, start, len(token_ids), "length", None)]))
    return Group("", "train", Prompt(""), episodes)


async def start_engine(name: str):
    if name == "vllm":
        from instar.engines.vllm.engine import VllmEngine

        arguments = {"enforce_eager": True, "block_size": 32}
        engine = VllmEngine(MODEL, dtype="float32", max_length=512, arguments=arguments)
        await engine.prepare_for_pushes()
    else:
        import torch
        from transformers import AutoTokenizer

        from instar.engines.builtin.engine import BuiltinEngine
        from instar.models.loading import load_model

        model = load_model(MODEL, torch.float32, torch.device("cpu"))
        engine = BuiltinEngine(model, AutoTokenizer.from_pretrained(MODEL))
    await engine.keep_loaded_weights()
    return engine


def training_seconds(policy, group: Group) -> float:
    from instar import Batch

    started = time.monotonic()
    for micro_batch in policy.pack(Batch(1, 0, [group], max_lag=0)):
        policy.logprobs(micro_batch).sum().backward()
    return time.monotonic() - started


async def measure(engine_name: str, kinds: list[str]) -> dict[str, dict[str, float]]:
    """Returns, by kind, the best rates in tokens a second. The built-in engine's replies also go to a trainer."""
    engine = await start_engine(engine_name)
    policy = None
    if engine_name == "builtin":
        from instar import Policy

        policy = Policy.load(MODEL)
    tokens = GROUPS * SAMPLES * REPLY_TOKENS
    figures: dict[str, dict[str, float]] = {kind: {} for kind in kinds}
    for _ in range(ROUNDS):
        for kind, best in figures.items():
            requests = requests_of(engine.tokenizer, KINDS[kind])
            started = time.monotonic()
            replies = await asyncio.gather(*(sample(engine, request) for request in requests))
            best[engine_name] = max(tokens / (time.monotonic() - started), best.get(engine_name, 0))
            if policy:
                group = group_of(requests, replies, is_plain=kind == "plain")
                best["trainer"] = max(tokens / training_seconds(policy, group), best.get("trainer", 0))
                supports = [support for reply in replies for support in getattr(reply, "supports", ())]
                best["ids in a support"] = sum(map(len, supports)) / 4 / tokens
                best["bytes a token"] = len(encode(group)) / tokens
    await engine.close()
    return figures


def run_in(tree: Path, engine_name: str, kinds: list[str]) -> None:
    """Measures in a process that imports Instar from `tree`, and prints the figures."""
    path = os.pathsep.join(str(tree / folder) for folder in ("", "protocol", "services"))
    command = [sys.executable, __file__, "--measure", engine_name, *kinds]
    env = VLLM | os.environ | {"PYTHONPATH": path}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=3600)
    if done.returncode:
        sys.exit(f"{engine_name} failed:\n{done.stderr[-2000:]}")
    for kind, figures in json.loads(done.stdout.rpartition("\nfigures ")[2].splitlines()[0]).items():
        label = kind if tree == ROOT else f"{kind}, at the commit"
        print(f"{label:24}", ", ".join(f"{name} {figure:.1f}" for name, figure in figures.items()))


def main() -> None:
    restart_tuned()
    if sys.argv[1:2] == ["--measure"]:
        print(f"\nfigures {json.dumps(asyncio.run(measure(sys.argv[2], sys.argv[3:])))}")
        return
    commit = sys.argv[1] if sys.argv[1:] else PLAIN_COMMIT
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
        subprocess.run(["tar", "--extract"], cwd=earlier, input=archive, check=True)
        for engine_name in ("builtin", "vllm"):
            run_in(Path(earlier), engine_name, ["plain"])
            run_in(ROOT, engine_name, list(KINDS))
            run_in(Path(earlier), engine_name, ["plain"])


if __name__ == "__main__":
    main()
