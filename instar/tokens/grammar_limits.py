"""The sizes past which a constraint is refused before it is compiled.

A short schema can be costly. llguidance writes a rule for each item that an array may have, and follows properties and
references by recursion. It ends the whole process when it runs out of memory or stack, so that must never happen.
"""

from collections import Counter
from typing import Any

from instar.sampling.grammar import GrammarError

MAX_GRAMMAR_CHARACTERS = 200_000  # a grammar travels with each request, and is stored with each reply
MAX_REGEX_CHARACTERS = 10_000  # the memory that one takes to compile can grow with the square of its length

_PARTS = "properties and references"
_PATTERNS = "patternProperties"
_ITEMS = "array items, by minItems and maxItems"
_REGEXES = "characters in its patterns"
# Each is for the whole schema.
_SCHEMA_LIMITS = {_PARTS: 1000, _PATTERNS: 100, _ITEMS: 10_000, _REGEXES: MAX_REGEX_CHARACTERS}


def check_size(characters: int) -> None:
    """Raises GrammarError if a grammar, or what it is to be made of, is too long."""
    if characters > MAX_GRAMMAR_CHARACTERS:
        raise GrammarError(f"the constraint has {characters:,} characters; the limit is {MAX_GRAMMAR_CHARACTERS:,}")


def check_regex_size(characters: int) -> None:
    """Raises GrammarError if a regex would be too costly to compile."""
    if characters > MAX_REGEX_CHARACTERS:
        raise GrammarError(f"the regex has {characters:,} characters; the limit is {MAX_REGEX_CHARACTERS:,}")


def check_schema_size(schema: Any) -> None:
    """Raises GrammarError if a JSON schema would be too costly to compile."""
    counts = Counter[str]()
    pending = [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict):
            pending += part.values()
            counts[_PARTS] += max(_length(part.get("properties")), _length(part.get("required"))) + ("$ref" in part)
            counts[_PATTERNS] += _length(part.get("patternProperties"))
            counts[_REGEXES] += sum(map(len, _regexes(part)))
            counts[_ITEMS] += max(_count(part.get("minItems")), _count(part.get("maxItems")))
    for what, limit in _SCHEMA_LIMITS.items():
        if counts[what] > limit:
            raise GrammarError(f"the schema has {counts[what]:,} {what}; the limit is {limit:,}")


def _regexes(part: dict[str, Any]) -> list[str]:
    names = part.get("patternProperties")
    given = [part.get("pattern"), *(names if isinstance(names, dict) else ())]
    return [regex for regex in given if isinstance(regex, str)]


def _length(value: Any) -> int:
    return len(value) if isinstance(value, dict | list) else 0


def _count(value: Any) -> int:
    return max(value, 0) if isinstance(value, int) else 0  # llguidance refuses any other value
