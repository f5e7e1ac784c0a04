"""The config's keys by their full names, such as "train.lr": which exist, and which values each takes."""

import difflib
import math
from typing import Any, get_args

import msgspec
from msgspec.structs import FieldInfo

from instar_protocol.errors import InstarError
from instar_services.config.schema import Config, ModelConfig

_LEAST_SIMILARITY = 0.82  # of a misspelt key to the key that we suggest, by difflib's ratio


def _list_fields() -> dict[str, FieldInfo]:
    fields = {}
    for section in msgspec.structs.fields(Config):
        for field in msgspec.structs.fields(section.type):
            fields[f"{section.name}.{field.name}"] = field
    return fields


FIELDS = _list_fields()
# Keys whose value is a table with any entries.
TABLE_KEYS = [key for key, field in FIELDS.items() if field.type == dict[str, Any]]
# Keys that name data: a file, a data set, a function, or a list of sources.
SOURCE_KEYS = ("data.train", "data.eval", "sft.data")
# Estimators that compare the samples of a prompt, and so need several.
GROUP_ESTIMATORS = ("grpo", "dr_grpo", "rloo", "reinforce_baseline")
# Keys that name one of these built-in functions, or a user's function as "file.py:name".
FUNCTION_KEYS = {
    "train.estimator": (*GROUP_ESTIMATORS, "reinforce", "gae", "on_policy_distill"),
    "train.loss": ("ppo_clip", "gspo", "cispo"),
    "rollout.filter": ("none", "varied_scores"),
}


def get_value(config: Config, key: str) -> Any:
    """Returns the config's value for a key such as "train.lr"."""
    section, _, name = key.partition(".")
    return getattr(getattr(config, section), name)


def set_value(config: Config, key: str, value: Any) -> None:
    """Changes the config's value for a key such as "train.lr", with no check."""
    section, _, name = key.partition(".")
    setattr(getattr(config, section), name, value)


def default_values() -> dict[str, Any]:
    """Returns each key's default, as a config file would have it."""
    sections = msgspec.json.decode(msgspec.json.encode(Config(model=ModelConfig(""))))
    return {f"{section}.{name}": value for section, entries in sections.items() for name, value in entries.items()}


def known_key(key: str) -> str:
    """Returns the key in lower case. If there is no such key, raises InstarError with a hint."""
    if key.lower() in FIELDS:
        return key.lower()
    raise InstarError(f"unknown config key {key}; {_hint(key)}")


def convert_value(key: str, value: Any) -> Any:
    """Returns the value in the key's type, or raises InstarError."""
    value_type = FIELDS[key].type
    if key in SOURCE_KEYS and isinstance(value, list):
        value = [{"path": source} if isinstance(source, str) else source for source in value]
    if key == "agent.rewards" and isinstance(value, list):
        value = [{"function": reward} if isinstance(reward, str) else reward for reward in value]
    try:
        converted = msgspec.convert(value, value_type, strict=False)
    except msgspec.ValidationError as error:
        raise InstarError(f"{key} cannot be {value!r}: {_expectation(value_type, error)}") from None
    if isinstance(converted, float) and not math.isfinite(converted):
        raise InstarError(f"{key} must be finite")
    return converted


def _expectation(value_type: Any, error: msgspec.ValidationError) -> str:
    choices = [repr(choice) for choice in get_args(value_type) if isinstance(choice, str)]
    if choices:
        return f"expected {' or '.join(choices)}"
    return str(error).replace("`", "").lower()


def _hint(unknown: str) -> str:
    if guess := _likeliest_key(unknown.lower()):
        return f"did you mean {guess}?"
    section = unknown.partition(".")[0]
    siblings = [field.name for key, field in FIELDS.items() if key.startswith(f"{section}.")]
    if siblings:
        return f"[{section}] has {', '.join(siblings)}"
    return f"the sections are {', '.join(Config.__struct_fields__)}"


def _likeliest_key(unknown: str) -> str | None:
    """Prefers a key of the same name in another section to a key that is spelt alike."""
    name = unknown.rpartition(".")[2]
    namesakes = [key for key, field in FIELDS.items() if field.name == name]
    if namesakes and "." not in unknown:  # with no section given, [train] is the likeliest
        return f"train.{name}" if f"train.{name}" in namesakes else namesakes[0]
    if namesakes:
        matches = difflib.get_close_matches(unknown, namesakes, n=1, cutoff=0)
    else:
        matches = difflib.get_close_matches(unknown, FIELDS, n=1, cutoff=_LEAST_SIMILARITY)
    return matches[0] if matches else None
