"""The fixed opponent, which plays any legal move."""

import random
import re


def legal_moves(observation: str) -> list[str]:
    """Reads the piles from the game's text, and returns each move that they allow."""
    board = observation.rpartition("Current Pile:")[2]
    piles = re.findall(r"pile (\d+): (\d+)", board)
    return [f"[{pile} {count}]" for pile, size in piles for count in range(1, int(size) + 1)]


def random_move(observation: str) -> str:
    """Uses a generator of its own, since the game draws from the global one."""
    return random.Random().choice(legal_moves(observation))
