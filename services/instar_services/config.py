"""The run's TOML file: its keys, their defaults, and every check that needs only the file."""

import difflib
import hashlib
import math
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
import tomli_w
from msgspec import Meta, Struct, field

from instar.sampling_params import SamplingParams
from instar_protocol.errors import InstarError
from instar_protocol.messages import Count, Positive
from instar_protocol.subjects import check_name

AboveZero = Annotated[float, Meta(gt=0)]
NotNegative = Annotated[float, Meta(ge=0)]
Text = Annotated[str, Meta(min_length=1)]


class RunConfig(Struct):
    dir: str = ""  # runs/<the config file's name>
    name: str = ""  # on the bus; derived from dir
    seed: int = 0


class ModelConfig(Struct):
    name: Text
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    template_args: dict[str, Any] = {}
    response_template: str | None = None
    processor_args: dict[str, Any] = {}

    @property
    def chat_settings(self) -> dict[str, Any]:
        return {
            key: getattr(self, key)
            for key in ("name", "template_args", "response_template", "processor_args")
        }


class AgentConfig(Struct):
    path: Text
    timeout: AboveZero = 600.0
    max_turns: Positive = 32
    concurrency: Positive = 512
    raw_replies: bool = False
    image_sources: list[Text] = []


class DataConfig(Struct):
    train: Text
    eval: str | None = None
    prompt_key: str = "prompt"
    label_key: str = "label"


class RolloutConfig(Struct):
    groups_per_step: Positive = 8
    samples_per_prompt: Positive = 8
    max_new_tokens: Positive = 512
    max_length: Positive = 4096
    temperature: AboveZero = 1.0
    top_p: float = 1.0
    stop: list[str] = []
    ahead: Count = 1

    def sampling(self, temperature: float | None = None) -> SamplingParams:
        temperature = self.temperature if temperature is None else temperature
        return SamplingParams(self.max_new_tokens, temperature, self.top_p, self.stop)


class EngineConfig(Struct):
    backend: Literal["auto", "builtin", "vllm"] = "auto"
    replicas: Positive = 1
    max_batch: Positive = 256
    cache_tokens: Positive = 65536
    keep_kv: bool = False
    tensor_parallel: Positive = 1
    data_parallel: Positive = 1
    expert_parallel: Positive = 1
    vllm: dict[str, Any] = {}

    @property
    def ranks(self) -> int:
        """Of one replica."""
        return self.tensor_parallel * self.data_parallel

    @property
    def needs_vllm(self) -> bool:
        return self.ranks > 1 or bool(self.vllm)


class TrainConfig(Struct):
    steps: Positive = 100
    lr: NotNegative = 1e-6
    weight_decay: NotNegative = 0.0
    max_grad_norm: AboveZero = 1.0
    estimator: Literal["grpo"] = "grpo"
    max_lag: Count = 8
    ratio_cap: Annotated[float, Meta(ge=1)] = 2.0
    gate: tuple[NotNegative, NotNegative] = (0.5, 2.0)
    micro_batch_tokens: Positive = 4096
    consistency_tolerance: AboveZero | None = None
    checkpoint_every: Count = 0
    ranks: Positive = 1
    loader: Literal["auto", "transformers", "automodel"] = "auto"
    tensor_parallel: Positive = 1
    expert_parallel: Positive = 1
    context_parallel: Positive = 1
    activation_checkpointing: bool = False
    offload_optimizer: bool = False
    routing_replay: bool | None = None
    freeze_router: bool = False

    @property
    def needs_automodel(self) -> bool:
        return (
            self.loader == "automodel"
            or max(self.tensor_parallel, self.expert_parallel, self.context_parallel) > 1
        )


class EvalConfig(Struct):
    every: Count = 0
    samples_per_prompt: Positive = 1
    temperature: NotNegative | None = None


class BusConfig(Struct):
    url: str | None = None
    server: str | None = None


class Config(Struct, kw_only=True):
    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig
    agent: AgentConfig
    data: DataConfig
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    engine: EngineConfig = field(default_factory=EngineConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    bus: BusConfig = field(default_factory=BusConfig)


_FIELDS = {
    f"{section.name}.{key.name}": key
    for section in msgspec.structs.fields(Config)
    for key in msgspec.structs.fields(section.type)
}
_PATHS = ("run.dir", "agent.path", "data.train", "data.eval", "bus.server", "model.response_template")
_TABLES = [key for key, spec in _FIELDS.items() if spec.type == dict[str, Any]]  # take any keys of their own
# vLLM's arguments that Instar sets itself, or that would break an invariant.
_NOT_PASSED_ON = {
    "model": "set model.name",
    "dtype": "set model.dtype",
    "tensor_parallel_size": "set engine.tensor_parallel",
    "data_parallel_size": "set engine.data_parallel",
    "enable_expert_parallel": "set engine.expert_parallel",
    "enable_return_routed_experts": "set train.routing_replay",
    "pipeline_parallel_size": "an engine is split by engine.tensor_parallel and engine.data_parallel only",
    "worker_extension_cls": "pushes arrive through Instar's",
    "scheduling_policy": "the consistency check needs priority",
    "logprobs_mode": "the trainer needs the log-probs of the distribution that was sampled",
    "generation_config": "only [rollout] may shape the distribution",
    "override_generation_config": "only [rollout] may shape the distribution",
    "logits_processors": "only [rollout] may shape the distribution",
    "speculative_config": "pushes would not reach the draft model",
}


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """Paths in the file are relative to it. Those in overrides are relative to the working folder."""
    values = _resolve_paths(_flatten(_read(path)), path.absolute().parent)
    for key, value in _resolve_paths(dict(map(_parse_override, overrides)), Path.cwd()).items():
        table, _, name = key.rpartition(".")
        if table in _TABLES:
            values[table] = {**values.get(table, {}), name: value}
        else:
            values[key] = value
    sections: dict[str, dict[str, Any]] = {}
    for key, spec in _FIELDS.items():
        if key in values:
            sections.setdefault(key.partition(".")[0], {})[spec.name] = _convert(key, values[key])
        elif spec.required:
            raise InstarError(f"{path} must set {key}")
    config = msgspec.convert(sections, Config)

    run = config.run
    run.dir = run.dir or str(Path.cwd() / "runs" / path.stem)
    slug = re.sub(r"[^A-Za-z0-9]+", "-", Path(run.dir).name)[:40]
    run.name = run.name or f"{slug}-{hashlib.sha256(run.dir.encode()).hexdigest()[:6]}"
    _check_together(config)
    return config


def dump_config(config: Config) -> str:
    sections = msgspec.to_builtins(config)
    return tomli_w.dumps(
        {name: {k: v for k, v in keys.items() if v is not None} for name, keys in sections.items()}
    )


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InstarError(f"cannot read the config {path}: {error.strerror}") from None
    except UnicodeError:
        raise InstarError(f"{path} is not UTF-8 text") from None
    except tomllib.TOMLDecodeError as error:
        raise InstarError(f"{path} is not valid TOML: {error}") from None


def _flatten(document: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for section, keys in document.items():
        if isinstance(keys, dict):
            values |= {_known(f"{section}.{key}"): value for key, value in keys.items()}
        else:
            values[_known(section)] = keys
    return values


def _known(key: str) -> str:
    if key in _FIELDS:
        return key
    same_name = [known for known in _FIELDS if known.partition(".")[2] == key.rpartition(".")[2].lower()]
    guesses = difflib.get_close_matches(
        key.lower(), same_name or _FIELDS, n=1, cutoff=0 if same_name else 0.82
    )
    section = key.partition(".")[0]
    siblings = [known.partition(".")[2] for known in _FIELDS if known.startswith(section + ".")]
    if guesses:
        hint = f"did you mean {guesses[0]}?"
    elif siblings:
        hint = f"[{section}] has {', '.join(siblings)}"
    else:
        hint = f"the sections are {', '.join(Config.__struct_fields__)}"
    raise InstarError(f"unknown config key {key}; {hint}")


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise InstarError(f"{text!r} is not of the form section.key=value")
    kind = Any if key.rpartition(".")[0] in _TABLES else _FIELDS[_known(key)].type
    if kind in (str, str | None, Text):  # "run.dir=2024" names a folder
        return key, value[1:-1] if re.fullmatch(r"\".*\"|'.*'", value) else value
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:  # a bare word, or a number or truth value as Python spells it
        return key, float(value) if re.fullmatch(r"\.\d+|\d+\.", value) else value


def _resolve_paths(values: dict[str, Any], base: Path) -> dict[str, Any]:
    for key, value in values.items():
        if value and isinstance(value, str):
            path = base / Path(value).expanduser() if key in (*_PATHS, "model.name") else None
            if path and (key in _PATHS or path.is_dir()):
                values[key] = str(path.resolve())
        elif key == "agent.image_sources" and isinstance(value, list):
            values[key] = [s if "://" in str(s) else str((base / str(s)).resolve()) for s in value]
    return values


def _convert(key: str, value: Any) -> Any:
    kind = _FIELDS[key].type
    try:
        converted = msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        choices = [repr(choice) for choice in get_args(kind) if isinstance(choice, str)]
        problem = f"expected {' or '.join(choices)}" if choices else str(error).replace("`", "").lower()
        raise InstarError(f"{key} cannot be {value!r}: {problem}") from None
    if isinstance(converted, float) and not math.isfinite(converted):
        raise InstarError(f"{key} must be finite")
    return converted


def _check_together(config: Config) -> None:
    rollout, train = config.rollout, config.train
    check_name(config.run.name, "run.name")
    rollout.sampling().checked()
    if rollout.samples_per_prompt < 2:
        raise InstarError(
            "rollout.samples_per_prompt must be 2 or more: GRPO compares the samples of a prompt"
        )
    if train.max_lag < rollout.ahead:
        raise InstarError(
            f"train.max_lag={train.max_lag} would mask most tokens of rollout.ahead={rollout.ahead}"
        )
    if not train.gate[0] < 1 < train.gate[1]:
        raise InstarError(f"train.gate must be a band around 1, not {list(train.gate)}")
    if rollout.max_length > config.engine.cache_tokens and config.engine.backend != "vllm":
        raise InstarError(f"rollout.max_length does not fit engine.cache_tokens={config.engine.cache_tokens}")
    _check_parallel_sizes(config.engine, train)
    for argument in config.engine.vllm.keys() & _NOT_PASSED_ON:
        raise InstarError(f"engine.vllm.{argument} cannot be set: {_NOT_PASSED_ON[argument]}")
    if config.eval.every and not config.data.eval:
        raise InstarError("eval.every needs data.eval")
    if config.bus.url and "@" in config.bus.url:
        raise InstarError("bus.url is saved with the run, so it must hold no secret: set INSTAR_BUS_TOKEN")


def _check_parallel_sizes(engine: EngineConfig, train: TrainConfig) -> None:
    if engine.backend == "builtin" and engine.needs_vllm:
        raise InstarError(
            "the built-in engine has one rank and takes no engine.vllm: set engine.backend=vllm"
        )
    if engine.expert_parallel not in (1, engine.ranks):
        raise InstarError(
            "vLLM spreads experts over all ranks of an engine or over none, so engine.expert_parallel must "
            f"be 1 or tensor_parallel * data_parallel = {engine.ranks}"
        )
    if train.ranks % (train.tensor_parallel * train.context_parallel) or train.ranks % train.expert_parallel:
        raise InstarError(
            f"train.ranks={train.ranks} must be a multiple of train.tensor_parallel * "
            "train.context_parallel, and of train.expert_parallel"
        )
    if train.loader == "transformers" and train.needs_automodel:
        raise InstarError("tensor, expert and context parallel training need train.loader=automodel")
    if engine.vllm.get("enable_prefix_caching") is False and train.routing_replay:
        raise InstarError(
            "vLLM reports experts only with prefix caching, and train.routing_replay needs them"
        )
