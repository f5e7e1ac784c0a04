"""Writes data/: figures drawn here, or with `python prepare.py hiyouga/geometry3k` the real ones.

Geometry3K is by Lu et al. (2021).
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

FOLDER = Path(__file__).parent / "data"
HOW = "You may run code in a ```python block. Put the final answer in \\boxed{}."


def drawn(seed: int) -> dict:
    """A regular polygon. Only the figure tells how many sides it has."""
    rng = random.Random(seed)
    sides, length = rng.choice([3, 4, 6]), rng.randrange(11, 100)
    image, colour = Image.new("RGB", (256, 256), "white"), rng.choice(["red", "blue", "green", "orange"])
    circle = (rng.randrange(112, 144), rng.randrange(112, 144), rng.randrange(70, 105))
    ImageDraw.Draw(image).regular_polygon(circle, sides, rng.randrange(-10, 10), fill=colour)
    prompt = f"<image>Each side is {length} long. What is the perimeter?"
    turns = [
        prompt,
        f"```python\nprint({sides} * {length})\n```",
        f"Output: {sides * length}",
        f"\\boxed{{{sides * length}}}",
    ]
    messages = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, turns, strict=True)]
    return {"prompt": prompt, "label": str(sides * length), "images": [image], "messages": messages}


def geo3k(row: dict) -> dict:
    return {"prompt": f"{row['problem']}\n{HOW}", "label": row["answer"], "images": row["images"]}


def write(name: str, rows) -> None:
    (FOLDER / name).mkdir(parents=True, exist_ok=True)
    with (FOLDER / f"{name}.jsonl").open("w") as file:
        for number, row in enumerate(rows):
            paths = [f"{name}/{number}-{index}.png" for index in range(len(row["images"]))]
            for image, path in zip(row["images"], paths, strict=True):
                image.convert("RGB").save(FOLDER / path)
            file.write(json.dumps(row | {"images": paths}) + "\n")


def main(source: str | None = None) -> None:
    if source is None:
        for name, seeds in {"sft": range(48), "eval": range(100, 164), "train": range(200, 456)}.items():
            write(name, map(drawn, seeds))
        return
    import datasets

    splits = datasets.load_dataset(source)
    for name, split in {"train": "train", "eval": "test"}.items():
        write(f"geo3k-{name}", map(geo3k, splits[split]))


if __name__ == "__main__":
    main(*sys.argv[1:])
