"""The prompts that a config's [data] names."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import instar
from instar.data.prompts import as_prompt, check_labels
from instar.data.user_files import load_function, users_traceback
from instar_services.config import Config
from instar_services.config.schema import SourceConfig


def training_prompts(config: Config) -> instar.Mix:
    data, sources = config.data, config.data.sources("train")
    weights = [source.weight for source in sources]
    return instar.Mix(
        [*map(read_source, sources)], weights, seed=config.run.seed, shuffle=data.shuffle, epochs=data.epochs
    )


def evaluation_prompts(config: Config) -> list[instar.Prompt]:
    return [prompt for source in config.data.sources("eval") for prompt in read_source(source)]


def read_source(source: SourceConfig) -> Iterable[instar.Prompt]:
    keys = source.prompt_key or "prompt", source.label_key or "label"
    if not source.is_function:
        return instar.read_prompts(source.path, *keys, source=source.name)
    try:
        rows = load_function(source.path)()
    except Exception as error:
        raise instar.InstarError(f"{source.path} failed:\n{users_traceback(error)}") from None
    if not isinstance(rows, Iterable):
        raise instar.InstarError(f"{source.path} must return or yield rows, not {rows!r:.60}")
    if isinstance(rows, Sequence) or hasattr(rows, "__len__"):
        return instar.read_prompts(rows, *keys, source=source.name)
    return _one_by_one(rows, source, *keys)


def _one_by_one(rows: Iterable[Any], source: SourceConfig, prompt_key: str, label_key: str) -> Iterator[instar.Prompt]:
    """A generator may have no end."""
    count = 0
    try:
        for row in rows:
            prompt = as_prompt(row, prompt_key, label_key, source.name)
            if not count:
                check_labels([prompt], label_key, "it")
            yield prompt
            count += 1
    except Exception as error:
        raise instar.InstarError(f"{source.path}, row {count + 1}: {users_traceback(error)}") from None
