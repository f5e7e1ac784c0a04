"""The config's sections, keys and defaults. Each class is a section of the TOML file, and `Config` holds them all."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from instar.sampling_params import SamplingParams
from instar_protocol.access import BusAddress
from instar_protocol.errors import InstarError
from instar_protocol.messages import Count, Positive, Purpose, Staging

# `Count` is an integer from 0 up, and `Positive` an integer from 1 up.
AboveZero = Annotated[float, Meta(gt=0)]
NotNegative = Annotated[float, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Beta = Annotated[float, Meta(ge=0, lt=1)]
Text = Annotated[str, Meta(min_length=1)]
Opponent = Annotated[str, Meta(pattern=r"^(self|random|frozen|.+\.py:\w+)$")]
SeedCount = Annotated[int, Meta(ge=0, le=1_000_000)]

OVERLONG = "overlong"  # the length penalty's name among a reward's parts
_LEAST_RUN_TIMEOUT = 1800  # seconds that a trainer waits for the other services


class RunConfig(Struct):
    """[run]: where the run keeps its files, and how the launcher treats it."""

    dir: str = ""  # the run's folder; by default runs/<the config file's name>
    name: str = ""  # the run's name on the bus; by default derived from `dir`
    seed: int = 0  # orders the prompts and seeds all sampling
    hang_timeout: AboveZero = 60.0  # seconds without a heartbeat, after which the launcher restarts a service
    check_sizes: bool = True  # on GPUs, first estimate memory and disk, split shared GPUs, and refuse what cannot fit


class ModelConfig(Struct):
    """[model]: the model that trains, and how chats become its tokens."""

    name: Text  # a Hugging Face hub id or a folder, of a model or of a peft adapter
    # To compute in. "auto" is float32 on a CPU and bfloat16 on a GPU. The trainer's own weights stay float32.
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"  # "auto" takes GPUs if there are any
    chat_template: Text | None = None  # a Jinja file, or a model whose template to use; by default the tokenizer's
    template_args: dict[str, Any] = {}  # variables for the chat template, such as enable_thinking
    response_template: str | None = None  # a JSON file that says how to parse replies; by default the tokenizer's
    processor_args: dict[str, Any] = {}  # for a vision model's processor

    @property
    def chat_settings(self) -> dict[str, Any]:
        """The arguments of `ChatFormat.load`."""
        return {
            "name": self.name,
            "chat_template": self.chat_template,
            "template_args": self.template_args,
            "response_template": self.response_template,
            "processor_args": self.processor_args,
        }


class RewardConfig(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """One entry of `agent.rewards`."""

    function: Annotated[str, Meta(pattern=r".:\w+$")]  # "file.py:name", or "module:name" from an installed package
    weight: float = 1.0
    name: str = ""  # in the metrics; by default the function's
    args: dict[str, Any] = {}  # further keyword arguments for the function, or those of a factory that makes it
    form: Literal["instar", "trl", "verl"] | None = None  # by default told from the function's parameters

    @property
    def part_name(self) -> str:
        """The function's name among a reward's parts."""
        return self.name or self.function.rpartition(":")[2]


class McpServerConfig(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """An entry of `agent.tools` that names an MCP server, by one of these two."""

    command: list[Text] = []  # a program and its arguments, which speaks over its standard input and output
    url: Text | None = None  # a server that speaks streamable HTTP


RequestSetting = Literal[
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "logit_bias",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "stop",
    "seed",
    "reasoning",
]


class AgentConfig(Struct):
    """[agent]: the user's code that plays and scores episodes, and the pools that run that code."""

    path: Text | None = None  # the agent's Python file; with none, an episode is one reply, `tools` or `env`
    rewards: list[RewardConfig] = []  # reward functions, which add to any reward of the agent's
    tools: list[Text | McpServerConfig] = []  # functions as "file.py:name", and MCP servers, for a tool loop
    env: Text | None = None  # a library's environment, as "LIBRARY:ID"
    env_args: dict[str, Any] = {}  # arguments for that environment
    opponent: Opponent = "self"  # in a TextArena game: "self", "random", "frozen" or "file.py:function"
    overlong_buffer: Count = 0  # a length penalty grows over so many tokens before `rollout.max_new_tokens`
    overlong_penalty: NotNegative = 1.0  # what that penalty reaches at the limit
    timeout: AboveZero = 600.0  # seconds for an episode, with its waits in an engine's queue
    max_turns: Positive = 32  # the most replies in an episode
    # The reward of an episode that a limit ends before the agent gives one. "lowest" is the lower of 0 and its
    # group's lowest reward, and "drop" leaves the episode out.
    limit_reward: float | Literal["lowest", "drop"] = "lowest"
    concurrency: Positive = 512  # a pool takes no new task while it has so many episodes
    replicas: Positive = 1  # agent pools
    workers: Positive = 1  # processes in each pool
    memory_gb: AboveZero = 8.0  # resident memory at which a worker is killed
    raw_replies: bool = False  # give a chat agent its replies as text, with no parsing of tool calls or reasoning
    image_sources: list[Text] = []  # folders and URL prefixes from which a chat agent's requests may name images
    ignored_settings: list[RequestSetting] = []  # for these, a chat agent's calls that train get the run's values
    journal: bool = True  # after a fault or a resume, an episode goes on from its last finished turn


class SourceConfig(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """One entry of a list in `data.train` or `data.eval`."""

    path: Text  # a file, a data set as "hf:NAME", or a function as "file.py:name"
    name: str = ""  # each prompt's `source`; by default taken from `path`
    weight: AboveZero = 1.0  # how often training draws from this source, relative to the others
    agent: Text | None = None  # an agent file for this source, in place of `agent.path`
    prompt_key: str | None = None  # in place of `data.prompt_key`
    label_key: str | None = None  # in place of `data.label_key`

    @property
    def is_function(self) -> bool:
        """Whether a user's function gives the rows."""
        return ".py:" in self.path


class DataConfig(Struct):
    """[data]: the prompts."""

    train: Text | list[SourceConfig] | None = None  # a path as in `SourceConfig`, or several sources to mix
    eval: str | list[SourceConfig] | None = None  # held-out prompts, scored before the first step and after the last
    seeds: SeedCount = 0  # with `agent.env` and no `train`, so many tasks are repeated; 0 makes each task a new one
    prompt_key: str = "prompt"  # the prompt's column, or a path into a nested column
    label_key: str = "label"  # the label's column, or a path such as "reward_model.ground_truth"
    raw_prompts: bool = False  # an Env gives string prompts to the model as they are, with no chat template
    shuffle: bool = True  # shuffle each source for each epoch
    epochs: Positive | None = None  # passes over each source, after which the run ends; by default no limit
    rest_after: Count = 0  # a curriculum: a prompt rests after so many groups in a row with equal scores; 0 is never
    rest_for: Positive = 3  # the times that a resting prompt is skipped

    def sources(self, purpose: Purpose) -> list[SourceConfig]:
        """Returns the sources of `train` or `eval`, with their defaults filled in. A plain path gets no name."""
        given = getattr(self, purpose)
        if not given:
            return []
        if isinstance(given, str):
            return [SourceConfig(given, prompt_key=self.prompt_key, label_key=self.label_key)]
        return [
            replace(
                source,
                name=source.name or _name_from_path(source.path),
                prompt_key=source.prompt_key or self.prompt_key,
                label_key=source.label_key or self.label_key,
            )
            for source in given
        ]

    def all_sources(self) -> list[SourceConfig]:
        """Returns the sources of `train`, and then the sources of `eval`."""
        return self.sources("train") + self.sources("eval")

    def agents(self) -> dict[str, str]:
        """Returns the agent file of each source that has its own, by the source's name."""
        return {source.name: source.agent for source in self.all_sources() if source.agent}


def _name_from_path(path: str) -> str:
    """Returns "sums" for "data/sums.csv", "hf:org/sums?split=test" and "make.py:sums"."""
    without_query = path.partition("?")[0]
    file_name = without_query.rpartition("/")[2]
    name = file_name.rpartition(":")[2]
    return name.partition(".")[0]


class RolloutConfig(Struct):
    """[rollout]: what a batch is made of, and how its replies are sampled."""

    groups_per_step: Positive = 8  # prompts in a batch
    samples_per_prompt: Positive = 8  # episodes for each prompt, which form its group
    max_new_tokens: Positive = 512  # the most tokens in one reply
    max_length: Positive = 4096  # the most tokens in a segment: the prompt and all turns that extend it
    temperature: AboveZero = 1.0  # 0.01 or more
    top_p: float = 1.0  # samples among the likeliest tokens that together have this probability
    top_k: int = 0  # samples among so many of the likeliest tokens; 0 is all
    min_p: float = 0.0  # samples among the tokens with at least this share of the likeliest token's probability
    json_schema: dict[str, Any] | None = None  # each answer is JSON that fits this schema
    regex: str | None = None  # each answer matches this pattern
    choices: list[str] | None = None  # each answer is one of these
    stop: list[str] = []  # strings that end a reply
    # Batches that the engines sample ahead of the trainer. 0 is synchronous and on-policy; "auto" keeps them full.
    ahead: Count | Literal["auto"] = 1
    filter: str = "none"  # "varied_scores" replaces groups whose scores are all equal; or "file.py:function"

    def sampling(self, temperature: float | None = None) -> SamplingParams:
        """Returns these sampling settings, at another temperature if one is given."""
        if temperature is None:
            temperature = self.temperature
        return SamplingParams(
            max_tokens=self.max_new_tokens,
            temperature=temperature,
            top_p=self.top_p,
            stop=self.stop,
            top_k=self.top_k,
            min_p=self.min_p,
            json_schema=self.json_schema,
            regex=self.regex,
            choices=self.choices,
        )


class RouterConfig(Struct):
    """[router]: the service that picks an engine for each request."""

    replicas: Positive = 1  # router processes


class EngineConfig(Struct):
    """[engine]: the services that sample, and how pushes of new weights reach them."""

    backend: Literal["auto", "builtin", "vllm"] = "auto"  # "auto" takes vLLM if it is installed for the device
    replicas: Positive = 1  # engines, each with a whole copy of the model
    max_batch: Positive = 256  # requests that one engine advances at once
    cache_tokens: Positive = 65536  # the size of the built-in engine's key-value cache
    # Running requests keep their cache across a push. That is faster, but their later tokens are no exact samples.
    keep_kv: bool = False
    share_gpus: bool = False  # on one machine, let engines share GPUs with each other, or else with the trainer
    staging: Staging = "auto"  # where a push lands while the engine goes on sampling: "auto", "host" or "none"
    delta_pushes: bool = True  # in bfloat16, send only the values that changed; needs staging on every engine
    push_timeout: AboveZero = 60.0  # seconds for a push's process group to form, and for each bucket of weights
    stall_timeout: AboveZero = 300.0  # an engine with requests ends itself after so many seconds with no token
    tensor_parallel: Positive = 1  # vLLM ranks that split each layer
    data_parallel: Positive = 1  # vLLM's data parallel size inside one replica
    expert_parallel: Positive = 1  # 1, or tensor_parallel * data_parallel to spread experts over all ranks
    vllm: dict[str, Any] = {}  # further arguments for vLLM's engine
    compile: bool = False  # the built-in engine decodes in fixed shapes, and on a GPU with CUDA graphs

    @property
    def ranks(self) -> int:
        """The ranks of one replica, each with a GPU."""
        return self.tensor_parallel * self.data_parallel

    @property
    def needs_vllm(self) -> bool:
        """Whether any setting rules out the built-in engine."""
        return self.ranks > 1 or bool(self.vllm)


class FrozenConfig(Struct):
    """[frozen]: a teacher or judge that never trains, on engines of its own."""

    model: Text | None = None  # a Hugging Face hub id, or a folder
    replicas: Positive = 1  # engines for this model
    tensor_parallel: Positive = 1  # vLLM ranks in each engine
    vllm: dict[str, Any] = {}  # as `engine.vllm`


class LoraConfig(Struct):
    """[lora]: low-rank adapters."""

    rank: Count = 0  # above 0, only the adapters train
    alpha: Positive = 32  # the adapters' update is scaled by alpha / rank
    targets: list[Text] = []  # names of linear layers; by default the language model's, without head and routers


class SftConfig(Struct):
    """[sft]: supervised fine-tuning before the first step of RL."""

    data: Text | None = None  # conversations, whose assistant turns train
    messages_key: str = "messages"  # the conversations' column
    epochs: Positive = 1  # passes over the conversations
    batch_size: Positive = 32  # conversations in an update
    lr: NotNegative = 1e-5  # AdamW's learning rate


class TrainConfig(Struct):
    """[train]: the algorithm, and the processes that run it."""

    steps: Count = 100  # the step at which the run ends; 0 leaves only [sft]
    loop: Text | None = None  # a user's script, which runs in place of the stock trainer
    extra: dict[str, Any] = {}  # any settings for that script

    # The optimizer, AdamW.
    lr: NotNegative = 1e-6  # the peak learning rate
    warmup_steps: Count = 0  # steps of a linear rise to the peak
    lr_decay: Literal["constant", "linear", "cosine"] = "constant"  # from the peak, up to `steps`
    lr_floor: Share = 0.0  # the share of the peak at which a decay ends
    weight_decay: NotNegative = 0.0
    adam_betas: tuple[Beta, Beta] = (0.9, 0.999)  # the decay of the gradient's mean, and that of its square
    adam_eps: AboveZero = 1e-8  # added to the denominator
    max_grad_norm: AboveZero = 1.0  # gradients are clipped to this norm

    # Advantages.
    estimator: str = "grpo"  # a name from `keys.FUNCTION_KEYS`, or "file.py:function"
    per_turn: bool = False  # give each turn an advantage, from its own reward and the later rewards
    gamma: Share = 1.0  # the discount: for each turn with `per_turn`, for each token with "gae"
    gae_lambda: Share = 1.0  # from 0, which trusts the value head, to 1, which trusts the returns
    value_coef: NotNegative = 0.5  # the weight of GAE's value loss
    value_lr: NotNegative = 1e-4  # the value head's peak learning rate

    # The loss.
    loss: str = "ppo_clip"  # "gspo", "cispo", or "file.py:function"
    clip_low: NotNegative | None = None  # ratios are clipped at 1 - clip_low; each loss has its own default
    clip_high: NotNegative | None = None  # and at 1 + clip_high
    dual_clip: Annotated[float, Meta(gt=1)] | None = None  # bounds the ratio under a negative advantage
    aggregation: Literal["token_mean", "sequence_mean"] = "token_mean"  # whether tokens or sequences weigh the same
    mask_cut_replies: bool = False  # leave replies that were cut at their token limit out of the loss
    epochs: Positive = 1  # passes over each batch
    minibatches: Positive = 1  # updates in each pass, each on a share of the groups
    entropy_coef: float = 0.0  # the weight of an entropy bonus
    kl_coef: NotNegative = 0.0  # the weight of the KL from `model.name`; without LoRA, that takes a second model
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"  # which of Schulman's estimators gives that KL
    kl_target: AboveZero | None = None  # `kl_coef` is then only the start, and adapts to keep the KL near this
    kl_horizon: Positive = 10_000  # episodes in which that coefficient moves by at most a fifth
    load_balance_coef: NotNegative = 0.0  # the weight of a mixture of experts' load-balancing loss

    # The off-policy correction. A ratio is the trainer's probability over the probability that the engine sampled with.
    max_lag: Count = 8  # tokens from weights that are more versions old than this are masked
    correction_level: Literal["token", "sequence", "geometric"] = "token"  # which ratio weighs a token
    correction_mode: Literal["truncate", "clip", "mask"] = "truncate"  # what a ratio outside `ratio_bounds` gets
    ratio_bounds: tuple[NotNegative, NotNegative] = (0.5, 2.0)  # "truncate" uses only the upper bound
    gate: tuple[NotNegative, NotNegative] = (0.5, 2.0)  # a sequence trains only if its geometric mean ratio is inside

    micro_batch_tokens: Positive = 4096  # inputs in one forward pass; a longer segment is recomputed, and never cut
    # The mean gap between the engines' and the trainer's log-probs that stops the run.
    # By default 0.001 in float32, and 0.2 in bfloat16.
    consistency_tolerance: AboveZero | None = None
    reference_check: bool = True  # at the start, check engine and trainer against plain Transformers
    checkpoint_every: Count = 50  # steps between checkpoints, and the last step gets one too; 0 writes none
    keep_checkpoints: Positive = 2  # older checkpoints are deleted
    stall_timeout: NotNegative = 1800.0  # seconds that the loop may stand still before the trainer restarts; 0 is never

    # Processes and memory.
    ranks: Positive = 1  # trainer processes, one for each GPU
    loader: Literal["auto", "transformers", "automodel"] = "auto"  # "auto" takes AutoModel on a GPU, if installed
    tensor_parallel: Positive = 1  # ranks that split each layer; needs AutoModel
    expert_parallel: Positive = 1  # ranks that split the experts; needs AutoModel
    context_parallel: Positive = 1  # ranks that split each sequence; needs AutoModel
    activation_checkpointing: bool = False  # compute each layer again in the backward pass, to save memory
    offload_optimizer: bool = False  # keep AdamW's moments in host memory
    shares: bool | None = None  # whether each rank gets only its share of a batch; by default, with many ranks
    # The most of its GPU that a rank's tensors may take. Beside vLLM, the launcher sets this.
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] | None = None

    # Mixtures of experts, and vision models.
    # Train with the experts that the engine chose. By default on where possible; true refuses a run that cannot.
    routing_replay: bool | None = None
    freeze_router: bool = False  # do not train the layers that choose experts
    freeze_vision: bool = False  # do not train the vision tower

    def for_eval(self) -> "TrainConfig":
        """Returns the settings for `instar eval`, whose trainer is one rank that holds no model."""
        return replace(
            self,
            ranks=1,
            tensor_parallel=1,
            expert_parallel=1,
            context_parallel=1,
            loader="auto",
            routing_replay=False,
        )

    @property
    def distills(self) -> bool:
        """Whether advantages come from the frozen teacher, and not from rewards."""
        return self.estimator == "on_policy_distill"

    @property
    def needs_automodel(self) -> bool:
        """Whether any setting rules out training with Transformers alone."""
        is_split = max(self.tensor_parallel, self.expert_parallel, self.context_parallel) > 1
        return self.loader == "automodel" or is_split


class EvalConfig(Struct):
    """[eval]: how the prompts in `data.eval` are scored."""

    every: Count = 0  # also evaluate after each so many steps
    samples_per_prompt: Positive = 1  # episodes for each prompt, and the largest k of pass@k
    temperature: NotNegative | None = None  # by default `rollout.temperature`; 0 takes the likeliest token
    seeds: SeedCount = 64  # with `agent.env` and no `data.eval`, so many held-out tasks are scored; 0 is none
    opponent: Opponent | None = None  # by default a fixed `agent.opponent`, or else "random" if the game lists moves
    keep_best: bool = False  # keep the model with the highest held-out reward in best/


class LogConfig(Struct):
    """[log]: trackers that get a copy of metrics.jsonl."""

    tensorboard: bool = False  # write to tensorboard/ in the run's folder
    wandb: str | None = None  # the name of a Weights & Biases project


class BusConfig(Struct):
    """[bus]: the NATS server that joins the services. By default the launcher starts a private server."""

    url: str | None = None  # a server with JetStream, in place of the private server
    server: str | None = None  # the nats-server program for the private server
    retention_gb: AboveZero = 1.0  # the size to which the trainer trims the trajectory stream


class Config(Struct, kw_only=True):
    """All settings of a run, by section."""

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
        """Whether anything is sampled. A run with only [sft] needs no service but the trainer."""
        return bool(self.train.steps or self.train.loop or self.evaluates)

    @property
    def evaluates(self) -> bool:
        """Whether there are held-out prompts: those in `data.eval`, or an environment's own tasks."""
        return bool(self.data.eval or (self.agent.env and self.eval.seeds))

    @property
    def gives_rewards(self) -> bool:
        """Whether [agent] scores the episodes of a source that has no agent of its own."""
        return bool(self.agent.path or self.agent.rewards or self.agent.env)

    @property
    def agent_paths(self) -> list[str]:
        """Each agent file once, with `agent.path` first."""
        paths = [self.agent.path, *self.data.agents().values()]
        return list(dict.fromkeys(path for path in paths if path))

    def for_frozen(self) -> "Config":
        """Returns the config as the frozen model's engines see it, with [frozen] moved into [model] and [engine]."""
        if self.frozen.model is None:
            raise InstarError("a frozen engine needs frozen.model")
        model = ModelConfig(
            name=self.frozen.model,
            dtype=self.model.dtype,
            device=self.model.device,
            processor_args=self.model.processor_args,
        )
        engine = EngineConfig(
            backend=self.engine.backend,
            replicas=self.frozen.replicas,
            max_batch=self.engine.max_batch,
            cache_tokens=self.engine.cache_tokens,
            tensor_parallel=self.frozen.tensor_parallel,
            vllm=self.frozen.vllm,  # not a copy, so that the launcher's memory settings reach [frozen]
        )
        rollout = replace(self.rollout, max_length=self.rollout.max_length + 1)  # to score a full segment
        train = replace(self.train, routing_replay=False)
        return replace(self, model=model, engine=engine, rollout=rollout, train=train)


def run_arguments(config: Config, bus: BusAddress) -> dict[str, Any]:
    """Returns the arguments with which `instar.connect` joins this config's run."""
    return {
        "bus_url": bus.url,
        "name": bus.run,
        "credentials": vars(bus.credentials),
        "dir": config.run.dir,
        "seed": config.run.seed,
        "engines": config.engine.replicas,
        "timeout": max(_LEAST_RUN_TIMEOUT, 2 * config.agent.timeout),
        "consistency_tolerance": config.train.consistency_tolerance,
        "reference_check": config.train.reference_check,
        "routing_replay": config.train.routing_replay,
        "push_timeout": config.engine.push_timeout,
        "delta_pushes": config.engine.delta_pushes,
        "retention_gb": config.bus.retention_gb,
        "config": msgspec.to_builtins(config),
    }
