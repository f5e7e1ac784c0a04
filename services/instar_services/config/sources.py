"""The prompts that a config's [data] names."""

from collections.abc import Iterable, Iterator
from typing import Any

import instar
from instar.data.prompts import as_prompt, check_labels
from instar.data.user_files import load_function, users_traceback
from instar_services.config.schema import Config, SourceConfig


def training_prompts(config: Config) -> instar.Mix:
    """Returns the sources in `data.train`, mixed by their weights."""
    sources = config.data.sources("train")
    return instar.Mix(
        [read_source(source) for source in sources],
        [source.weight for source in sources],
        seed=config.run.seed,
        shuffle=config.data.shuffle,
        epochs=config.data.epochs,
    )


def evaluation_prompts(config: Config) -> list[instar.Prompt]:
    """Returns all prompts of all sources in `data.eval`, in order."""
    prompts: list[instar.Prompt] = []
    for source in config.data.sources("eval"):
        prompts.extend(read_source(source))
    return prompts


def read_source(source: SourceConfig) -> Iterable[instar.Prompt]:
    """Returns the prompts of a file, a data set or a user's function."""
    prompt_key = source.prompt_key or "prompt"
    label_key = source.label_key or "label"
    if not source.is_function:
        return instar.read_prompts(source.path, prompt_key, label_key, source=source.name)
    rows = _call_users_function(source.path)
    if hasattr(rows, "__len__"):
        return instar.read_prompts(rows, prompt_key, label_key, source=source.name)
    return _read_lazily(rows, source, prompt_key, label_key)


def _call_users_function(path: str) -> Iterable[Any]:
    try:
        rows = load_function(path)()
    except Exception as error:
        raise instar.InstarError(f"{path} failed:\n{users_traceback(error)}") from None
    if not isinstance(rows, Iterable):
        raise instar.InstarError(f"{path} must return or yield rows, not {rows!r:.60}")
    return rows


def _read_lazily(rows: Iterable[Any], source: SourceConfig, prompt_key: str, label_key: str) -> Iterator[instar.Prompt]:
    """A generator may have no end, so each row is read when it is needed."""
    row_number = 1
    try:
        for row in rows:
            prompt = as_prompt(row, prompt_key, label_key, source.name)
            if row_number == 1:
                check_labels([prompt], label_key, "it")
            yield prompt
            row_number += 1
    except Exception as error:
        raise instar.InstarError(f"{source.path}, row {row_number}: {users_traceback(error)}") from None
