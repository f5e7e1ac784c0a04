"""An LLM judge that ranks a group's episodes against each other."""

import asyncio
import re
from collections import defaultdict
from statistics import fmean
from typing import Any

from instar.agents.chat.agent import ChatContext
from instar.agents.chat.client import complete
from instar.tokens.messages import Messages, as_messages

_QUESTION = """Compare two responses to one task.

<task>
{task}
</task>
{reference}
<response A>
{first}
</response A>

<response B>
{second}
</response B>

{criteria} End your answer with "Verdict: A" or "Verdict: B", or with "Verdict: tie" if they are equally good."""
_VERDICT = re.compile(r"verdict\W*(?:response\W*)?(a|b|tie)\b", re.IGNORECASE)
_POINTS_OF_FIRST = {"a": 1.0, "b": 0.0, "tie": 0.5}


async def judge(
    completions: list[Any],
    opening: list[Messages],
    messages: list[Messages],
    label: list[Any],
    ctx: ChatContext,
    criteria: str = "Which response is more correct and more helpful?",
    opponents: int = 1,
    show_label: bool = False,
    max_tokens: int = 512,
) -> list[float | None]:
    """A reward function that gives each episode its share of wins in comparisons within its group, from 0 to 1.

    The judge is `frozen.model`, or else the policy. It sees each pair in both orders, so that a liking for the first or
    the second place cancels out. An episode with no readable verdict gets None.

    Args:
        criteria: What the judge is asked about the two responses.
        opponents: Each episode meets so many episodes after it, in a ring, and so many before it.
        show_label: Whether the judge sees the prompt's label as a reference answer.
        max_tokens: The most tokens in one verdict, with its reasoning.
    """
    if len(completions) == 1:  # as in most evaluations
        return [_POINTS_OF_FIRST["tie"]]
    # Players may have been told different things, which then count as part of their responses.
    shared = opening[0] if all(each == opening[0] for each in opening) else []
    max_characters = ctx.max_length // 2  # so that three such texts fit, at two or more characters a token
    task = _shortened(_as_text(shared), max_characters)
    reference = f"\n<reference answer>\n{label[0]}\n</reference answer>\n" if show_label else ""
    responses = [_shortened(_as_text(each[len(shared) :]), max_characters) for each in messages]

    async def points_of_first(first: str, second: str) -> float | None:
        if first == second:
            return _POINTS_OF_FIRST["tie"]
        question = _QUESTION.format(task=task, reference=reference, first=first, second=second, criteria=criteria)
        model = ctx.frozen_model or ctx.untrained_model
        answer = await complete(ctx, as_messages(question), model, temperature=0, max_tokens=max_tokens)
        verdicts = _VERDICT.findall(answer)
        return _POINTS_OF_FIRST[verdicts[-1].lower()] if verdicts else None

    pairs = _ring_pairs(len(responses), opponents)
    results = await asyncio.gather(*(points_of_first(responses[first], responses[second]) for first, second in pairs))
    points_by_pair = dict(zip(pairs, results, strict=True))

    points = defaultdict[int, list[float]](list)
    for first, second in pairs:
        as_first = points_by_pair[first, second]
        other_as_first = points_by_pair[second, first]
        if as_first is not None and other_as_first is not None:  # one order alone would carry the judge's bias
            points[first] += [as_first, 1 - other_as_first]
    return [fmean(points[index]) if points[index] else None for index in range(len(responses))]


def _ring_pairs(count: int, opponents: int) -> list[tuple[int, int]]:
    """Returns each pair of indexes that lie at most `opponents` apart in a ring, in both orders."""
    pairs = set()
    for first in range(count):
        for distance in range(1, min(opponents, count - 1) + 1):
            second = (first + distance) % count
            pairs |= {(first, second), (second, first)}
    return sorted(pairs)


def _shortened(text: str, max_characters: int) -> str:
    half = max_characters // 2
    return text if len(text) <= max_characters else f"{text[:half]}\n[...]\n{text[-half:]}"


def _as_text(messages: Messages) -> str:
    lines = []
    for message in messages:
        content = message.get("content") or ""
        if isinstance(content, list):
            content = " ".join(part.get("text", "(image)") for part in content)
        calls = "".join(f"\ncalls {call['function']}" for call in message.get("tool_calls") or [])
        lines.append(f"{message['role']}: {content}{calls}")
    return "\n".join(lines)
