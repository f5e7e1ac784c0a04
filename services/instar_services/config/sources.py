"""The prompts that a config's [data] names."""

from collections.abc import Iterable, Iterator
from typing import Any

import instar
from instar.data.prompts import as_prompt, check_labels, convert_rows, mention_missing_labels
from instar.data.user_files import load_function, users_traceback
from instar_services.config.schema import Config, SourceConfig


def training_prompts(config: Config) -> instar.Mix:
    """Returns the sources in `data.train`, mixed by their weights."""
    sources = config.data.sources("train")
    return instar.Mix(
        [read_source(source, expects_labels=not config.train.distills) for source in sources],
        [source.weight for source in sources],
        seed=config.run.seed,
        shuffle=config.data.shuffle,
        epochs=config.data.epochs,
    )


def evaluation_prompts(config: Config) -> list[instar.Prompt]:
    """Returns all prompts of all sources in `data.eval`, in order."""
    prompts: list[instar.Prompt] = []
    for source in config.data.sources("eval"):
        prompts.extend(read_source(source, expects_labels=not config.train.distills))
    return prompts


def read_source(source: SourceConfig, expects_labels: bool = False) -> Iterable[instar.Prompt]:
    """Returns the prompts of a file, a data set or a user's function. With `expects_labels`, warns if it has none."""
    prompt_key = source.prompt_key or "prompt"
    label_key = source.label_key or "label"
    rows = _call_users_function(source.path) if source.is_function else source.path
    if not hasattr(rows, "__len__"):
        return _read_lazily(rows, source, prompt_key, label_key, expects_labels)
    prompts = convert_rows(rows, prompt_key, label_key, source.name)
    if expects_labels:
        mention_missing_labels(prompts, label_key, source.path)
    return prompts


def _call_users_function(path: str) -> Iterable[Any]:
    try:
        rows = load_function(path)()
    except Exception as error:
        raise instar.InstarError(f"{path} failed:\n{users_traceback(error)}") from None
    if not isinstance(rows, Iterable):
        raise instar.InstarError(f"{path} must return or yield rows, not {rows!r:.60}")
    return rows


def _read_lazily(
    rows: Iterable[Any], source: SourceConfig, prompt_key: str, label_key: str, expects_labels: bool
) -> Iterator[instar.Prompt]:
    """A generator may have no end, so each row is read when it is needed."""
    row_number = 1
    try:
        for row in rows:
            prompt = as_prompt(row, prompt_key, label_key, source.name)
            if row_number == 1:
                check_labels([prompt], label_key, "it")
                if expects_labels:
                    mention_missing_labels([prompt], label_key, source.path)
            yield prompt
            row_number += 1
    except Exception as error:
        raise instar.InstarError(f"{source.path}, row {row_number}: {users_traceback(error)}") from None
