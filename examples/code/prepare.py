"""Writes data/: one-line functions to write, with calls and the list that they must give."""

import json
import random
from pathlib import Path

TASKS = {
    "x plus {n}": lambda x, n: x + n,
    "x times {n}": lambda x, n: x * n,
    "{n} minus x": lambda x, n: n - x,
    "the remainder of x divided by {n}": lambda x, n: x % n,
    "the larger of x and {n}": max,
    "whether x is greater than {n}": lambda x, n: x > n,
}
INPUTS = (0, 7, 23, 61, 150)

if __name__ == "__main__":
    rows = [
        {
            "prompt": f"Write a Python function f(x) that returns {words.format(n=n)}. Give only the code.",
            "calls": [f"f({x})" for x in INPUTS],
            "label": str([function(x, n) for x in INPUTS]),
        }
        for words, function in TASKS.items()
        for n in range(2, 100)
    ]
    random.Random(0).shuffle(rows)
    (folder := Path(__file__).parent / "data").mkdir(exist_ok=True)
    for name, part in {"eval": rows[:64], "train": rows[64:]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
