"""What speculative decoding would save on a recorded run: python benchmarks/drafts.py RUN_DIR

A draft is the token that has most often followed the last few tokens, in the run's replies so far or in the request's
own context. The built-in engine's draw depends only on seed and position, so it would accept just those drafts that
equal the recorded token. Each batch is decoded on its own, and only an episode's first reply counts.
"""

import argparse
from collections import Counter, defaultdict
from pathlib import Path

import instar

CONTEXT_SIZES = (4, 3, 2, 1)
SETTINGS = [(0, 1.0), (1, 0.6), (1, 0.2), (3, 0.6), (3, 0.2)]  # the most drafts, and the least chance of the last

Tokens = tuple[int, ...]


class Drafter:
    """Guesses a context's next token, and learns from each sampled one."""

    def __init__(self) -> None:
        self._followers = defaultdict[Tokens, Counter[int]](Counter)
        self._copies = defaultdict[Tokens, Counter[bool]](Counter)  # whether copying from the context was right

    def guess(self, context: Tokens) -> tuple[float, int]:
        """Returns the chance that the best guess is right, and that guess."""
        guesses = [(0.0, 0)]
        for size in CONTEXT_SIZES:
            if followers := self._followers.get(context[-size:]):
                ((token, count),) = followers.most_common(1)
                guesses.append((count / (followers.total() + 1), token))
            if (copied := _copied(context, size)) is not None:
                record = self._copies[size, context[-1]]
                guesses.append(((record[True] + 1) / (record.total() + 2), copied))
        return max(guesses)

    def learn(self, context: Tokens, token: int) -> None:
        """Notes that this token was sampled after the context."""
        for size in CONTEXT_SIZES:
            self._followers[context[-size:]][token] += 1
            if (copied := _copied(context, size)) is not None:
                self._copies[size, context[-1]][copied == token] += 1


def _copied(context: Tokens, size: int) -> int | None:
    """Returns what followed the last `size` tokens where the context last had them."""
    starts = reversed(range(len(context) - size))
    return next((context[start + size] for start in starts if context[start : start + size] == context[-size:]), None)


def decode(replies: list[tuple[Tokens, int]], drafter: Drafter, most: int, least_chance: float) -> tuple[int, int]:
    """Returns the passes and the rows that a batch needs after its prefill. A reply is its tokens and its start."""
    running = [(tokens, start + 1) for tokens, start in replies]
    passes = 0
    rows = 0
    while running := [(tokens, known) for tokens, known in running if known < len(tokens)]:
        inputs = set()  # equal contexts share a row
        advanced = []
        for tokens, known in running:
            context = tokens[:known]
            inputs.add(context)
            chance = 1.0
            reached = known + 1
            for _ in range(most):
                guess_chance, token = drafter.guess(context)
                chance *= guess_chance
                if chance < least_chance:
                    break
                context += (token,)
                inputs.add(context)
                reached += context == tokens[: len(context)]
            advanced.append((tokens, reached))
        for (tokens, known), (_, reached) in zip(running, advanced, strict=True):
            for position in range(known, min(reached, len(tokens))):
                drafter.learn(tokens[:position], tokens[position])
        running = advanced
        passes += 1
        rows += len(inputs)
    return passes, rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    batches = []
    for batch in instar.recorded_batches(parser.parse_args().run):
        firsts = [(episode.segments[episode.turns[0].segment], episode.turns[0]) for episode in batch.episodes]
        batches.append([(tuple(segment.token_ids[: turn.end].tolist()), turn.start) for segment, turn in firsts])
    for most, least_chance in SETTINGS:
        drafter = Drafter()
        passes, rows = zip(*(decode(replies, drafter, most, least_chance) for replies in batches), strict=True)
        means = f"{sum(passes) / len(batches):.1f} passes and {sum(rows) / len(batches):.0f} rows a batch"
        print(f"Up to {most} drafts, down to a chance of {least_chance}: {means}")


if __name__ == "__main__":
    main()
