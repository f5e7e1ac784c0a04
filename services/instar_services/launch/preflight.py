"""Finds the mistakes in a run's files, packages and models, before any process starts."""

import importlib.util
import itertools
from pathlib import Path

from instar import read_prompts
from instar.models.adapters import adapter_base
from instar.tokens.images import images_in
from instar_protocol.errors import InstarError, describe
from instar_services.config import Config
from instar_services.config.keys import FUNCTION_KEYS, get_value
from instar_services.config.schema import SourceConfig
from instar_services.config.sources import read_source

_ROWS_SEARCHED_FOR_IMAGES = 16
_MAX_CAUSE_LENGTH = 200
_TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".json", ".txt")


def check_files(config: Config) -> bool:
    """Raises InstarError if a file is missing or its prompts cannot be read. Returns whether prompts have images."""
    for setting, path in _code_files(config).items():
        if path and not Path(path).is_file():
            raise InstarError(f"{setting}: there is no file {path}")
    template = config.model.chat_template
    if template and template.endswith(_TEMPLATE_SUFFIXES) and not Path(template).is_file():  # or else it is a model
        raise InstarError(f"model.chat_template: there is no file {template}")
    if config.sft.data:
        read_prompts(config.sft.data, config.sft.messages_key)
    has_images = False
    for source in config.data.all_sources():
        if not source.is_function:  # users' code runs only in the services
            has_images |= _starts_with_images(source, config)
    return has_images


def check_trainer(config: Config, on_gpu: bool) -> None:
    """Raises InstarError if the trainer needs a GPU or a package that this machine lacks."""
    if config.model.device == "cuda" and not on_gpu:
        raise InstarError("model.device is 'cuda', but no GPU is visible")
    if not config.train.needs_automodel:
        return
    if not on_gpu:
        raise InstarError("the [train] settings need NeMo AutoModel, but it runs only on GPUs")
    if not importlib.util.find_spec("nemo_automodel"):
        raise InstarError("the [train] settings need NeMo AutoModel, but it is not installed: see docs/scaling.md")


def check_model(name: str, key: str) -> None:
    """Raises InstarError, under the config's `key`, unless the model exists. Of a hub model, fetches the config."""
    try:
        if adapter_base(name):  # this has found the base's config
            return
    except InstarError as error:
        raise InstarError(f"{key}: {error}") from None
    if Path(name).is_dir():
        if not Path(name, "config.json").is_file():
            raise InstarError(f"{key}: the folder {name} has no config.json")
        return
    if name.startswith((".", "/", "~")):
        raise InstarError(f"{key}: there is no folder {name}")
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, "config.json")
    except Exception as error:  # the hub's client raises many kinds, and the remedy is the same
        first_line = describe(error).strip().splitlines()[0]
        cause = first_line[:_MAX_CAUSE_LENGTH]
        raise InstarError(f"{key}: {name!r} is neither a folder nor a model that the hub serves ({cause})") from None


def _code_files(config: Config) -> dict[str, str | None]:
    """Returns the user's Python files, by the setting that names each. A setting may name none."""
    files = {"agent.path": config.agent.path, "train.loop": config.train.loop}
    for key in FUNCTION_KEYS:
        files[key] = _file_of(get_value(config, key))
    tools = [tool for tool in config.agent.tools if isinstance(tool, str)]
    for function in [*tools, *(reward.function for reward in config.agent.rewards)]:
        if _file_of(function).endswith(".py"):  # or else it is an installed module
            files[function] = _file_of(function)
    for name, path in config.data.agents().items():
        files[f"the agent of {name}"] = path
    for source in config.data.all_sources():
        if source.is_function:
            files[source.path] = _file_of(source.path)
    return files


def _file_of(function: str) -> str:
    """Returns the file of "file.py:name", and "" for a built-in function."""
    return function.rpartition(":")[0]


def _starts_with_images(source: SourceConfig, config: Config) -> bool:
    prompts = read_source(source, env=config.agent.env)
    first_prompts = itertools.islice(prompts, _ROWS_SEARCHED_FOR_IMAGES)
    return any(isinstance(prompt.content, list) and images_in(prompt.content) for prompt in first_prompts)
