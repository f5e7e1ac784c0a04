"""The config's keys and their defaults. docs/configuration.md says what each means."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from instar.sampling_params import SamplingParams
from instar_protocol.access import BusAddress
from instar_protocol.errors import InstarError
from instar_protocol.messages import Count, Positive, Purpose, Staging

AboveZero = Annotated[float, Meta(gt=0)]
NotNegative = Annotated[float, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Text = Annotated[str, Meta(min_length=1)]


class RunConfig(Struct):
    dir: str = ""  # runs/<the config file's name>
    name: str = ""  # on the bus; derived from dir
    seed: int = 0
    hang_timeout: AboveZero = 60.0
    check_sizes: bool = True


class ModelConfig(Struct):
    name: Text
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    template_args: dict[str, Any] = {}
    response_template: str | None = None
    processor_args: dict[str, Any] = {}

    @property
    def chat_settings(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("name", "template_args", "response_template", "processor_args")}


class AgentConfig(Struct):
    path: Text | None = None
    timeout: AboveZero = 600.0
    max_turns: Positive = 32
    concurrency: Positive = 512
    replicas: Positive = 1
    workers: Positive = 1
    memory_gb: AboveZero = 8.0
    raw_replies: bool = False
    image_sources: list[Text] = []


class SourceConfig(Struct, forbid_unknown_fields=True, omit_defaults=True):
    path: Text
    name: str = ""
    weight: AboveZero = 1.0
    agent: Text | None = None
    prompt_key: str | None = None
    label_key: str | None = None

    @property
    def is_function(self) -> bool:
        return ".py:" in self.path


class DataConfig(Struct):
    train: Text | list[SourceConfig] | None = None
    eval: str | list[SourceConfig] | None = None
    prompt_key: str = "prompt"
    label_key: str = "label"
    shuffle: bool = True
    epochs: Positive | None = None

    def sources(self, purpose: Purpose) -> list[SourceConfig]:
        """With their defaults filled in. One that is given as a plain path has no name."""
        given = getattr(self, purpose) or []
        return [
            replace(
                source,
                name="" if isinstance(given, str) else source.name or _name_of(source),
                prompt_key=source.prompt_key or self.prompt_key,
                label_key=source.label_key or self.label_key,
            )
            for source in ([SourceConfig(given)] if isinstance(given, str) else given)
        ]

    def agents(self) -> dict[str, str]:
        """By the name of each source that has its own."""
        return {source.name: source.agent for source in self.sources("train") + self.sources("eval") if source.agent}


def _name_of(source: SourceConfig) -> str:
    last = source.path.partition("?")[0].rpartition("/")[2]
    return last.rpartition(":")[2].partition(".")[0]


class RolloutConfig(Struct):
    groups_per_step: Positive = 8
    samples_per_prompt: Positive = 8
    max_new_tokens: Positive = 512
    max_length: Positive = 4096
    temperature: AboveZero = 1.0
    top_p: float = 1.0
    stop: list[str] = []
    ahead: Count = 1
    filter: str = "none"

    def sampling(self, temperature: float | None = None) -> SamplingParams:
        temperature = self.temperature if temperature is None else temperature
        return SamplingParams(self.max_new_tokens, temperature, self.top_p, self.stop)


class RouterConfig(Struct):
    replicas: Positive = 1


class EngineConfig(Struct):
    backend: Literal["auto", "builtin", "vllm"] = "auto"
    replicas: Positive = 1
    max_batch: Positive = 256
    cache_tokens: Positive = 65536
    keep_kv: bool = False
    share_gpus: bool = False
    staging: Staging = "auto"
    delta_pushes: bool = True
    push_timeout: AboveZero = 60.0
    stall_timeout: AboveZero = 300.0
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


class FrozenConfig(Struct):
    model: Text | None = None
    replicas: Positive = 1
    tensor_parallel: Positive = 1
    vllm: dict[str, Any] = {}


class LoraConfig(Struct):
    rank: Count = 0
    alpha: Positive = 32
    targets: list[Text] = []


class SftConfig(Struct):
    data: Text | None = None
    messages_key: str = "messages"
    epochs: Positive = 1
    batch_size: Positive = 32
    lr: NotNegative = 1e-5


class TrainConfig(Struct):
    steps: Count = 100
    loop: Text | None = None
    extra: dict[str, Any] = {}
    lr: NotNegative = 1e-6
    warmup_steps: Count = 0
    lr_decay: Literal["constant", "linear", "cosine"] = "constant"
    lr_floor: Share = 0.0
    weight_decay: NotNegative = 0.0
    max_grad_norm: AboveZero = 1.0
    estimator: str = "grpo"
    per_turn: bool = False
    gamma: Share = 1.0
    gae_lambda: Share = 1.0
    value_coef: NotNegative = 0.5
    value_lr: NotNegative = 1e-4
    loss: str = "ppo_clip"
    clip_low: NotNegative | None = None
    clip_high: NotNegative | None = None
    dual_clip: Annotated[float, Meta(gt=1)] | None = None
    aggregation: Literal["token_mean", "sequence_mean"] = "token_mean"
    epochs: Positive = 1
    minibatches: Positive = 1
    entropy_coef: float = 0.0
    kl_coef: NotNegative = 0.0
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    max_lag: Count = 8
    correction_level: Literal["token", "sequence", "geometric"] = "token"
    correction_mode: Literal["truncate", "clip", "mask"] = "truncate"
    ratio_bounds: tuple[NotNegative, NotNegative] = (0.5, 2.0)
    gate: tuple[NotNegative, NotNegative] = (0.5, 2.0)
    micro_batch_tokens: Positive = 4096
    consistency_tolerance: AboveZero | None = None
    reference_check: bool = True
    checkpoint_every: Count = 50
    keep_checkpoints: Positive = 2
    ranks: Positive = 1
    loader: Literal["auto", "transformers", "automodel"] = "auto"
    tensor_parallel: Positive = 1
    expert_parallel: Positive = 1
    context_parallel: Positive = 1
    activation_checkpointing: bool = False
    offload_optimizer: bool = False
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] | None = None
    routing_replay: bool | None = None
    freeze_router: bool = False
    freeze_vision: bool = False

    def for_eval(self) -> "TrainConfig":
        """One rank, which holds no model."""
        sizes = dict.fromkeys(("ranks", "tensor_parallel", "expert_parallel", "context_parallel"), 1)
        return replace(self, **sizes, loader="auto", routing_replay=False)

    @property
    def distills(self) -> bool:
        return self.estimator == "on_policy_distill"

    @property
    def needs_automodel(self) -> bool:
        return self.loader == "automodel" or max(self.tensor_parallel, self.expert_parallel, self.context_parallel) > 1


class EvalConfig(Struct):
    every: Count = 0
    samples_per_prompt: Positive = 1
    temperature: NotNegative | None = None


class LogConfig(Struct):
    tensorboard: bool = False
    wandb: str | None = None


class BusConfig(Struct):
    url: str | None = None
    server: str | None = None
    retention_gb: AboveZero = 1.0


class Config(Struct, kw_only=True):
    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig
    agent: AgentConfig = field(default_factory=AgentConfig)
    data: DataConfig = field(default_factory=DataConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    router: RouterConfig = field(default_factory=RouterConfig)
    engine: EngineConfig = field(default_factory=EngineConfig)
    frozen: FrozenConfig = field(default_factory=FrozenConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    sft: SftConfig = field(default_factory=SftConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    log: LogConfig = field(default_factory=LogConfig)
    bus: BusConfig = field(default_factory=BusConfig)

    @property
    def needs_engines(self) -> bool:
        return bool(self.train.steps or self.train.loop or self.data.eval)

    @property
    def agent_paths(self) -> list[str]:
        return [*dict.fromkeys(filter(None, [self.agent.path, *self.data.agents().values()]))]

    def for_frozen(self) -> "Config":
        """The config as the frozen model's engines see it."""
        frozen, engine = self.frozen, self.engine
        if frozen.model is None:
            raise InstarError("a frozen engine needs frozen.model")
        return replace(
            self,
            model=ModelConfig(
                frozen.model, self.model.dtype, self.model.device, processor_args=self.model.processor_args
            ),
            engine=EngineConfig(
                engine.backend,
                frozen.replicas,
                engine.max_batch,
                engine.cache_tokens,
                tensor_parallel=frozen.tensor_parallel,
                vllm=frozen.vllm,
            ),
            rollout=replace(self.rollout, max_length=self.rollout.max_length + 1),  # to score a full segment
            train=replace(self.train, routing_replay=False),
        )


def run_arguments(config: Config, bus: BusAddress) -> dict[str, Any]:
    """What `instar.connect` needs to join this config's run."""
    return {
        "bus_url": bus.url,
        "name": bus.run,
        "credentials": vars(bus.credentials),
        "dir": config.run.dir,
        "seed": config.run.seed,
        "engines": config.engine.replicas,
        "timeout": max(1800, 2 * config.agent.timeout),
        "consistency_tolerance": config.train.consistency_tolerance,
        "reference_check": config.train.reference_check,
        "routing_replay": config.train.routing_replay,
        "push_timeout": config.engine.push_timeout,
        "delta_pushes": config.engine.delta_pushes,
        "retention_gb": config.bus.retention_gb,
        "config": msgspec.to_builtins(config),
    }
