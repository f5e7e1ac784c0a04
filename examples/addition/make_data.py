"""Writes train.jsonl and eval.jsonl. No evaluation sum is trained on, in either order of its terms."""

import itertools
import json
import random
from pathlib import Path

generator = random.Random(0)
pairs = [generator.sample(pair, 2) for pair in itertools.combinations_with_replacement(range(1, 50), 2)]
generator.shuffle(pairs)
for name, chosen in {"eval": pairs[:128], "train": pairs[128:640]}.items():
    rows = [json.dumps({"prompt": f"What is {a} + {b}?", "label": str(a + b)}) + "\n" for a, b in chosen]
    Path(__file__).with_name(f"{name}.jsonl").write_text("".join(rows))
