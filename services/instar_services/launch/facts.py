"""What the launcher knows about a model before any process loads it."""

import os
import subprocess
import sys

import msgspec

from instar_protocol.errors import InstarError
from instar_services.config import Config

_SURVEY_SECONDS = 600
_ERROR_CHARACTERS = 2000


class Question(msgspec.Struct):
    """How a run means to use the config's model."""

    config: Config
    backend: str  # of its engines
    trains: bool  # or it is only sampled from
    has_images: bool = False


class ModelFacts(msgspec.Struct):
    """A model's shape, in counts of values and not of bytes. A width is for one token in one layer."""

    parameters: int
    expert_parameters: int
    adapter_parameters: int  # 0 without LoRA
    largest_layer: int
    outside_layers: int  # embeddings, head and the like
    stored_in_bfloat16: bool
    vocabulary: int
    hidden_size: int
    layers: int
    caching_layers: int  # those that keep keys and values
    max_positions: int | None
    norms: int  # of the residual stream, in one layer
    heads: int
    key_heads: int
    query_width: int
    cached_width: int  # keys and values together
    compressed_width: int | None  # what vLLM caches in their place, for latent attention
    recurrent_width: int  # of the values in a layer of linear attention, if there is any
    mlp_width: int  # for a mixture of experts, of the active ones together
    active_experts: int
    trains_on_trees: bool
    eager_attention: bool  # whether Transformers builds the whole matrix of attention scores


def survey_model(question: Question) -> ModelFacts:
    """Returns the model's facts, or raises InstarError if the model cannot be used as the question says.

    A child process does the work, so that the launcher needs no torch. It takes seconds, and touches no GPU.
    """
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "instar_services.launch.survey"],
            input=msgspec.json.encode(question),
            capture_output=True,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_TELEMETRY": "1"},
            timeout=_SURVEY_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise InstarError(f"reading the config of {question.config.model.name} took {_SURVEY_SECONDS} s") from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace")[-_ERROR_CHARACTERS:]
        raise InstarError(f"cannot size {question.config.model.name}; run.check_sizes=false skips that:\n{cause}")
    answer: ModelFacts | str = msgspec.json.decode(done.stdout.splitlines()[-1], type=ModelFacts | str)
    if isinstance(answer, str):
        raise InstarError(answer)
    return answer
