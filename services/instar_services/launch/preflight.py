"""The mistakes that can be found before any process starts."""

import importlib.util
import itertools
import operator
from pathlib import Path

from instar import read_prompts
from instar.tokens.images import images_in
from instar_protocol.errors import InstarError, describe
from instar_services.config import Config
from instar_services.config.checks import FUNCTIONS
from instar_services.config.sources import read_source

_ROWS_SEARCHED_FOR_IMAGES = 16


def check_files(config: Config) -> bool:
    """Returns whether any prompt in them has an image."""
    files = {"agent.path": config.agent.path, "train.loop": config.train.loop}
    for key in FUNCTIONS:
        files[key] = operator.attrgetter(key)(config).rpartition(":")[0]
    sources = config.data.sources("train") + config.data.sources("eval")
    files |= {f"the agent of {name}": path for name, path in config.data.agents().items()}
    files |= {source.path: source.path.rpartition(":")[0] for source in sources if source.is_function}
    for key, path in files.items():
        if path and not Path(path).is_file():
            raise InstarError(f"{key}: there is no file {path}")
    if config.sft.data:
        read_prompts(config.sft.data, config.sft.messages_key)
    has_images = False
    for source in sources:
        if not source.is_function:  # users' code runs in the services
            first = itertools.islice(read_source(source), _ROWS_SEARCHED_FOR_IMAGES)
            has_images |= any(isinstance(prompt.content, list) and images_in(prompt.content) for prompt in first)
    return has_images


def check_trainer(config: Config, gpus: bool) -> None:
    if config.model.device == "cuda" and not gpus:
        raise InstarError("model.device is 'cuda', but no GPU is visible")
    if config.train.needs_automodel and not (gpus and importlib.util.find_spec("nemo_automodel")):
        lack = "it is not installed: see docs/scaling.md" if gpus else "it runs only on GPUs"
        raise InstarError(f"the [train] settings need NeMo AutoModel, but {lack}")


def check_model(name: str, key: str) -> None:
    """That it exists. For a hub model this fetches only its config."""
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
        cause = describe(error).strip().splitlines()[0][:200]
        raise InstarError(f"{key}: {name!r} is neither a folder nor a model that the hub serves ({cause})") from None
