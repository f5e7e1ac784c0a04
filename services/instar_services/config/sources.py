"""The prompts that a config's [data] names, or that stand for the tasks of its `agent.env`."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import instar
from instar.data.prompts import as_prompt, check_labels, convert_rows, mention_missing_labels
from instar.data.seeded import FIRST_HELD_OUT_SEED, first_training_seed, seeded_prompt, seeded_prompts
from instar.data.tables import read_table
from instar.data.user_files import load_function, users_traceback
from instar_protocol.messages import Purpose
from instar_services.config.schema import Config, SourceConfig


def training_prompts(config: Config) -> instar.Mix:
    """Returns the sources in `data.train`, mixed by their weights, or else the environment's own tasks."""
    env = config.agent.env
    sources = config.data.sources("train")
    if env and not sources:
        prompts = [_training_tasks(env, config.run.seed, config.data.seeds)]
        weights = None
    else:
        prompts = [read_source(source, not config.train.distills, env) for source in sources]
        weights = [source.weight for source in sources]
    return instar.Mix(prompts, weights, seed=config.run.seed, shuffle=config.data.shuffle, epochs=config.data.epochs)


def evaluation_prompts(config: Config) -> list[instar.Prompt]:
    """Returns all prompts of all sources in `data.eval`, in order, or else the environment's held-out tasks."""
    env = config.agent.env
    if env and not config.data.eval:
        return [seeded_prompt(env, {"seed": FIRST_HELD_OUT_SEED + index}) for index in range(config.eval.seeds)]
    prompts: list[instar.Prompt] = []
    for source in config.data.sources("eval"):
        prompts.extend(read_source(source, not config.train.distills, env))
    return prompts


def prompts_in_order(config: Config, purpose: Purpose, source_name: str | None = None) -> Iterable[instar.Prompt]:
    """Returns the rows of `data.train` or `data.eval` as they stand, or those of one source. They may have no end."""
    env = config.agent.env
    sources = config.data.sources(purpose)
    if source_name is not None:
        names = [source.name for source in sources if source.name]
        if source_name not in names:
            raise instar.InstarError(
                f"data.{purpose} has no source {source_name!r}; it names {', '.join(names) or 'none'}"
            )
        sources = [source for source in sources if source.name == source_name]
    if sources:
        return itertools.chain.from_iterable(read_source(source, env=env) for source in sources)
    if not env:
        raise instar.InstarError(f"the config sets no data.{purpose}")
    return evaluation_prompts(config) if purpose == "eval" else _training_tasks(env, config.run.seed, config.data.seeds)


def read_source(source: SourceConfig, expects_labels: bool = False, env: str | None = None) -> Iterable[instar.Prompt]:
    """Returns the prompts of a file, a data set or a user's function. With `expects_labels`, warns if it has none.

    With an `env`, the rows choose that environment's tasks, unless the source has an agent of its own.
    """
    if env and not source.agent:
        return _chosen_tasks(source, env)
    prompt_key = source.prompt_key or "prompt"
    label_key = source.label_key or "label"
    rows = _call_users_function(source.path) if source.is_function else source.path
    if not hasattr(rows, "__len__"):
        return _read_lazily(rows, source, prompt_key, label_key, expects_labels)
    prompts = convert_rows(rows, prompt_key, label_key, source.name)
    if expects_labels:
        mention_missing_labels(prompts, label_key, source.path)
    return prompts


def _training_tasks(env: str, run_seed: int, count: int) -> Iterable[instar.Prompt]:
    """Returns a list of `count` tasks, or for 0 an endless stream."""
    prompts = (seeded_prompt(env, {"seed": seed}) for seed in itertools.count(first_training_seed(run_seed)))
    return list(itertools.islice(prompts, count)) if count else prompts


def _chosen_tasks(source: SourceConfig, env: str) -> Iterable[instar.Prompt]:
    if not source.is_function:
        return list(seeded_prompts(env, read_table(source.path, "seed").rows, source.path, source.name))
    rows = _call_users_function(source.path)
    prompts = seeded_prompts(env, enumerate(rows, 1), source.path, source.name)
    return list(prompts) if hasattr(rows, "__len__") else prompts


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
