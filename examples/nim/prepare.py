"""Writes the starting piles for training and evaluation, and a warm start of random legal moves."""

import itertools
import json
import random
from pathlib import Path

import textarena
from opponent import legal_moves

HELD_OUT = [(2, 4), (4, 3), (5, 1), (3, 5)]  # no training game starts from these
TRAINING = [piles for piles in itertools.product(range(1, 6), repeat=2) if piles not in HELD_OUT]
EVAL_GAMES = 128
EXAMPLES = 320
DATA = Path(__file__).parent / "data"


def random_game(piles: tuple[int, ...], rng: random.Random) -> list[dict]:
    """Returns each move of a game between random players as a conversation."""
    game = textarena.make("Nim-v0-train", piles=list(piles))
    game.reset(num_players=2)
    examples = []
    is_over = False
    while not is_over:
        observation = game.get_observation()[1].strip()
        move = rng.choice(legal_moves(observation))
        messages = [{"role": "user", "content": observation}, {"role": "assistant", "content": move}]
        examples.append({"messages": messages})
        is_over = game.step(move)[0]
    return examples


def write(name: str, rows: list[dict]) -> None:
    DATA.mkdir(exist_ok=True)
    (DATA / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    rng = random.Random(0)
    examples = []
    while len(examples) < EXAMPLES:
        examples += random_game(rng.choice(TRAINING), rng)
    write("sft.jsonl", examples[:EXAMPLES])
    write("train.jsonl", [{"seed": 0, "env_args": {"piles": piles}} for piles in TRAINING])
    # The seed decides the policy's seat, so each start is played from both.
    starts = [HELD_OUT[seed // 2 % len(HELD_OUT)] for seed in range(EVAL_GAMES)]
    write("eval.jsonl", [{"seed": seed, "env_args": {"piles": piles}} for seed, piles in enumerate(starts)])


if __name__ == "__main__":
    main()
