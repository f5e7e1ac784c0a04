"""Writes data/: sums and products too large to guess, and a few worked examples for a warm start."""

import json
import random
from pathlib import Path

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": NUMBERS}} for name in ("multiply", "add")]


def row(a: int, b: int) -> dict:
    name, word, result = ("multiply", "times", a * b) if (a + b) % 2 else ("add", "plus", a + b)
    question, call = f"What is {a} {word} {b}?", {"name": name, "arguments": {"a": a, "b": b}}
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "name": name, "content": str(result)},
        {"role": "assistant", "content": f"It is {result}."},
    ]
    return {"prompt": question, "label": str(result), "tools": TOOLS, "messages": messages}


if __name__ == "__main__":
    pairs = iter(random.Random(0).sample([(a, b) for a in range(100, 1000) for b in range(100, 1000)], 5000))
    (folder := Path(__file__).parent / "data").mkdir(exist_ok=True)
    for name, count in {"sft": 32, "eval": 64, "train": 4096}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row(*next(pairs))) + "\n" for _ in range(count)))
