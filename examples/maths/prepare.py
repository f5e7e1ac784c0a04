"""Writes data/ from GSM8K or DAPO-style rows: python prepare.py [HUB_DATA_SET or FILE.jsonl]

GSM8K is by Cobbe et al. (2021), and DAPO-Math-17k by Yu et al. (2025).
"""

import json
import random
import sys
from pathlib import Path

HELD_OUT = 256  # or a quarter, if that is less


def convert(row: dict) -> dict:
    if "reward_model" in row:
        return {"prompt": row["prompt"], "label": row["reward_model"]["ground_truth"]}
    prompt = f"{row['question']}\nPut the final answer in \\boxed{{}}."
    return {"prompt": prompt, "label": row["answer"].rpartition("####")[2].strip().replace(",", "")}


def main(source: str = "openai/gsm8k") -> None:
    if Path(source).is_file():
        given = map(json.loads, Path(source).read_text().splitlines())
    else:
        import datasets

        given = datasets.load_dataset(source, "main" if "gsm8k" in source else None, split="train")
    # DAPO repeats each of its problems many times, and a repeat must not end up among the held-out ones.
    rows = list({str(row["prompt"]): json.dumps(row) + "\n" for row in map(convert, given)}.values())
    random.Random(0).shuffle(rows)
    folder, cut = Path(__file__).parent / "data", min(HELD_OUT, len(rows) // 4)
    folder.mkdir(exist_ok=True)
    (folder / "eval.jsonl").write_text("".join(rows[:cut]))
    (folder / "train.jsonl").write_text("".join(rows[cut:]))


if __name__ == "__main__":
    main(*sys.argv[1:])
