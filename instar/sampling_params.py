"""The sampling settings that users read and set."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from instar_protocol.errors import InstarError
from instar_protocol.messages import Constraint, Sampling

_DEFAULT_MAX_TOKENS = 512
_MIN_TEMPERATURE = 0.01  # vLLM raises any lower temperature but 0 to this
_MAX_TEMPERATURE = 1e38  # the engines hold it in float32
_MAX_BIAS = 100
_MAX_BIASED_TOKENS = 1024
_MAX_PENALTY = 2
_REPETITION_PENALTIES = (0.01, 100)
_CONSTRAINTS = ("json_schema", "regex", "choices")


@dataclass
class SamplingParams:
    """How replies are sampled. A setting left at None stays as it was; a run starts at 512 tokens and temperature 1.

    Training takes all of these into account. A reply has at most one of `json_schema`, `regex` and `choices`, so giving
    one replaces an earlier one. `regex=""` lifts it.
    """

    max_tokens: int | None = None  # for one reply
    temperature: float | None = None  # 0 is greedy
    top_p: float | None = None  # keeps the likeliest tokens that together have this probability
    stop: Sequence[str] | None = None  # strings that end a reply
    top_k: int | None = None  # keeps so many of the likeliest tokens; 0 or -1 keeps all
    min_p: float | None = None  # keeps the tokens with at least this share of the likeliest token's probability
    json_schema: dict[str, Any] | None = None  # the answer is JSON that fits this schema
    regex: str | None = None  # the whole answer matches this pattern
    choices: Sequence[str] | None = None  # the answer is one of these
    logit_bias: Mapping[int, float] | None = None  # by token id, a number to add to its logit
    presence_penalty: float | None = None  # taken from the logit of each token that the reply has
    frequency_penalty: float | None = None  # the same, for each time that the reply has it
    repetition_penalty: float | None = None  # scales down the logit of each token in the context or the reply

    @classmethod
    def of(cls, sampling: Sampling) -> "SamplingParams":
        """Returns the settings that `checked` has turned into `sampling`."""
        constraint = sampling.constraint or Constraint()
        return cls(
            max_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            stop=list(sampling.stop),
            top_k=sampling.top_k,
            min_p=sampling.min_p,
            json_schema=json.loads(constraint.json_schema) if constraint.json_schema else None,
            regex=constraint.regex or None,
            choices=list(constraint.choices) or None,
            logit_bias=dict(sampling.logit_bias),
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            repetition_penalty=sampling.repetition_penalty,
        )

    def over(self, earlier: "SamplingParams") -> "SamplingParams":
        """Returns a copy of `earlier` in which the settings given here replace its own."""
        return earlier.changed({name: value for name, value in vars(self).items() if value is not None})

    def changed(self, changes: Mapping[str, Any]) -> "SamplingParams":
        """Returns a copy with these settings, by name."""
        gives_constraint = any(changes.get(name) is not None for name in _CONSTRAINTS)
        lifted = dict.fromkeys(_CONSTRAINTS) if gives_constraint else {}
        return dataclasses.replace(self, **(lifted | dict(changes)))

    def checked(self) -> Sampling:
        """Returns the settings as engines get them, with defaults filled in. Raises InstarError for a bad setting."""
        max_tokens = _DEFAULT_MAX_TOKENS if self.max_tokens is None else self.max_tokens
        temperature = 1.0 if self.temperature is None else self.temperature
        stop = [self.stop] if isinstance(self.stop, str) else list(self.stop or ())
        if temperature > _MAX_TEMPERATURE:
            raise InstarError(f"temperature must be {_MAX_TEMPERATURE:g} or less, not {temperature}")
        if not (temperature == 0 or temperature >= _MIN_TEMPERATURE):
            raise InstarError(f"temperature must be 0, or {_MIN_TEMPERATURE} or more, not {temperature}")
        if max_tokens < 1:
            raise InstarError(f"max_tokens must be 1 or more, not {max_tokens}")
        if not all(isinstance(text, str) and text for text in stop):
            raise InstarError(f"stop must hold non-empty strings, not {stop!r}")
        top_k = self._number("top_k", 0, -1, 2**31)
        if not top_k.is_integer():
            raise InstarError(f"top_k must be a whole number, not {top_k}")
        return Sampling(
            int(max_tokens),
            float(temperature),
            stop,
            top_p=self._number("top_p", 1, 0, 1),
            top_k=max(int(top_k), 0),
            min_p=self._number("min_p", 0, 0, 1),
            logit_bias=self._checked_bias(),
            presence_penalty=self._number("presence_penalty", 0, -_MAX_PENALTY, _MAX_PENALTY),
            frequency_penalty=self._number("frequency_penalty", 0, -_MAX_PENALTY, _MAX_PENALTY),
            repetition_penalty=self._number("repetition_penalty", 1, *_REPETITION_PENALTIES),
            constraint=self._checked_constraint(),
        )

    def _number(self, name: str, default: float, lowest: float, highest: float) -> float:
        value = getattr(self, name)
        return float(default) if value is None else _within(name, value, lowest, highest)

    def _checked_bias(self) -> dict[int, float]:
        given = self.logit_bias or {}
        if len(given) > _MAX_BIASED_TOKENS:
            raise InstarError(f"logit_bias may have {_MAX_BIASED_TOKENS} tokens, not {len(given)}")
        for token in given:
            if not re.fullmatch("[0-9]{1,10}", str(token)) or int(token) >= 2**31:  # in JSON, an id is a string
                raise InstarError(f"the keys of logit_bias must be token ids, not {token!r:.100}")
        return {int(token): _within("logit_bias", bias, -_MAX_BIAS, _MAX_BIAS) for token, bias in given.items()}

    def _checked_constraint(self) -> Constraint | None:
        given = [name for name in _CONSTRAINTS if getattr(self, name) not in (None, "")]
        if len(given) > 1:
            raise InstarError(f"a reply can have one constraint, and not {' and '.join(given)}")
        if "json_schema" in given:
            if not isinstance(self.json_schema, dict):
                raise InstarError(f"json_schema must be a dict, not {self.json_schema!r:.100}")
            try:
                return Constraint(json_schema=json.dumps(self.json_schema, allow_nan=False))
            except (TypeError, ValueError, RecursionError) as error:
                raise InstarError(f"json_schema must be plain JSON: {error}") from None
        if "regex" in given:
            if not isinstance(self.regex, str):
                raise InstarError(f"regex must be a string, not {self.regex!r:.100}")
            return Constraint(regex=self.regex)
        if "choices" in given:
            choices = self.choices if isinstance(self.choices, list | tuple) else ()
            if not choices or not all(isinstance(choice, str) and choice for choice in choices):
                raise InstarError(f"choices must be a list of non-empty strings, not {self.choices!r:.100}")
            return Constraint(choices=list(choices))
        return None


def _within(name: str, value: Any, lowest: float, highest: float) -> float:
    if isinstance(value, str) or not lowest <= value <= highest:
        raise InstarError(f"{name} must be from {lowest} to {highest}, not {value!r:.100}")
    return float(value)
