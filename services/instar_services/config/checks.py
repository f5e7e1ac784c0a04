"""Refuses settings that cannot work together, or that cannot change when a run resumes."""

import math

from instar_protocol.errors import InstarError
from instar_protocol.subjects import check_name
from instar_services.config.keys import FUNCTION_KEYS, GROUP_ESTIMATORS, get_value
from instar_services.config.schema import OVERLONG, Config, DataConfig, EngineConfig, TrainConfig

_FIXED_ON_RESUME = (
    "run.seed",
    "model.name",
    "data.prompt_key",
    "sft.data",
    "lora.rank",
    "lora.alpha",
    "lora.targets",
    "data.shuffle",
    "data.seeds",
    "model.chat_template",
    "data.raw_prompts",
)
_ENV_LIBRARIES = ("reasoning-gym", "textarena", "gymnasium", "openenv", "verifiers")  # of instar.integrations
# vLLM's arguments that Instar sets itself, or that would break an invariant, each with the reason or the remedy.
_REFUSED_VLLM_ARGUMENTS = {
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


def missing_keys(config: Config, trains: bool) -> list[str]:
    """Returns the keys that the config leaves unset, although its other settings need them."""
    train = config.train
    sources = config.data.all_sources()
    agents = config.data.agents()
    each_source_has_agent = bool(sources) and all(source.name in agents for source in sources)
    needs_agent = config.needs_engines and not train.distills and not each_source_has_agent
    needs_prompts = trains and train.steps > 0 and not train.loop

    missing = []
    if needs_agent and not config.gives_rewards:
        missing.append("agent.path (or agent.rewards, or agent.env)")
    if needs_prompts and config.data.train is None and not config.agent.env:
        missing.append("data.train")
    return missing


def check_together(config: Config) -> None:
    """Raises InstarError for the first setting that does not go with the others."""
    check_name(config.run.name, "run.name")
    config.rollout.sampling().checked()
    _check_function_names(config)
    _check_task(config)
    _check_env(config)
    _check_bands(config)
    _check_estimator(config)
    _check_training(config)
    _check_idle_keys(config)
    _check_sources(config.data)
    _check_limits(config)
    _check_parallel_sizes(config.engine, config.train)
    if config.frozen.model:
        _check_parallel_sizes(config.for_frozen().engine, config.train)
    _check_vllm_arguments(config)
    for key in ("eval.every", "eval.keep_best"):
        if get_value(config, key) and not config.evaluates:
            raise InstarError(f"{key} needs data.eval, or agent.env and eval.seeds")
    if config.bus.url and "@" in config.bus.url:
        raise InstarError("bus.url is saved with the run, so it must hold no secret: set INSTAR_BUS_TOKEN")


def check_resume(config: Config, earlier: Config, step: int) -> None:
    """Raises InstarError unless `config` can go on from the checkpoint that `earlier` wrote at `step`."""
    if config.train.steps < step and not config.train.loop:
        raise InstarError(f"{config.run.dir} has had {step} steps, which is more than train.steps")
    if bool(config.train.kl_target) != bool(earlier.train.kl_target):  # a checkpoint has the coefficient only with it
        had = "with" if earlier.train.kl_target else "without"
        raise InstarError(
            f"{config.run.dir} cannot resume: it ran {had} train.kl_target. Keep that, or set another run.dir"
        )
    now = _fixed_settings(config)
    for key, value in _fixed_settings(earlier).items():
        if value != now.get(key):
            raise InstarError(
                f"{config.run.dir} cannot resume: it ran with {key}={value!r}. Set that, or another run.dir"
            )


def _fixed_settings(config: Config) -> dict[str, object]:
    fixed = {key: get_value(config, key) for key in _FIXED_ON_RESUME}
    weights = [source.weight for source in config.data.sources("train")]
    if len(weights) > 1:
        fixed["data.train's weights"] = weights
        fixed["data.epochs"] = config.data.epochs  # the end of one source changes whose turn it is
    return fixed


def _check_function_names(config: Config) -> None:
    for key, built_in in FUNCTION_KEYS.items():
        name = get_value(config, key)
        if name not in built_in and ":" not in name:
            raise InstarError(f"{key} cannot be {name!r}: expected {', '.join(built_in)} or file.py:function")


def _check_task(config: Config) -> None:
    agent = config.agent
    players = [key for key in ("agent.path", "agent.tools", "agent.env") if get_value(config, key)]
    if len(players) > 1:
        raise InstarError(f"{' and '.join(players)} each say how an episode is played: keep one")
    names = [reward.part_name for reward in agent.rewards] + ([OVERLONG] if agent.overlong_buffer else [])
    for name in names:
        if names.count(name) > 1:
            raise InstarError(f"two parts of the reward are called {name!r}: give the entry in agent.rewards a name")
    if not all(math.isfinite(reward.weight) for reward in agent.rewards):
        raise InstarError("each weight in agent.rewards must be finite")
    if agent.overlong_buffer > config.rollout.max_new_tokens:
        raise InstarError("agent.overlong_buffer must not pass rollout.max_new_tokens")
    if config.data.rest_after and config.rollout.samples_per_prompt < 2:
        raise InstarError("data.rest_after compares the samples of a prompt, so it needs two or more")


def _check_env(config: Config) -> None:
    env = config.agent.env
    data = config.data
    library, _, env_id = (env or "").partition(":")
    if library != "textarena":
        _require_defaults(config, ["agent.opponent", "eval.opponent"], without="a TextArena game in agent.env")
    if not env or data.train:
        _require_defaults(config, ["data.seeds"], without="agent.env, or with data.train")
    if not env or data.eval:
        _require_defaults(config, ["eval.seeds"], without="agent.env, or with data.eval")
    if not env:
        return
    if library not in _ENV_LIBRARIES or not env_id:
        raise InstarError(f"agent.env cannot be {env!r}: expected LIBRARY:ID, with one of {', '.join(_ENV_LIBRARIES)}")
    if "frozen" in (config.agent.opponent, config.eval.opponent) and not config.frozen.model:
        raise InstarError('the opponent "frozen" needs frozen.model')
    if not data.train and not data.seeds:
        _require_defaults(config, ["data.epochs", "data.rest_after"], without="data.seeds, as no task comes twice")


def _check_bands(config: Config) -> None:
    for key in ("train.gate", "train.ratio_bounds"):
        low, high = get_value(config, key)
        if not low <= 1 <= high or low == high:
            raise InstarError(f"{key} must be a band around 1, not {[low, high]}")


def _check_estimator(config: Config) -> None:
    train = config.train
    has_groups = config.rollout.samples_per_prompt > 1
    if train.estimator in GROUP_ESTIMATORS and not has_groups and not train.loop:
        raise InstarError(
            f"rollout.samples_per_prompt must be 2 or more: {train.estimator} compares the samples of a prompt"
        )
    if config.rollout.filter == "varied_scores" and not (has_groups and (config.gives_rewards or config.data.agents())):
        raise InstarError("rollout.filter=varied_scores needs rewards, and two samples of each prompt")
    if train.distills and not config.frozen.model:
        raise InstarError("on_policy_distill needs a teacher in frozen.model")
    if train.per_turn and train.estimator in ("gae", "on_policy_distill"):  # these give each token an advantage
        raise InstarError(f"train.per_turn has no effect on {train.estimator}")
    if train.gamma != 1 and not train.per_turn and train.estimator != "gae":
        raise InstarError("train.gamma needs train.per_turn or the estimator gae")


def _check_training(config: Config) -> None:
    train = config.train
    if train.dual_clip and train.loss in ("gspo", "cispo"):
        raise InstarError("train.dual_clip needs train.loss=ppo_clip")
    if train.minibatches > config.rollout.groups_per_step:
        raise InstarError("train.minibatches must not pass rollout.groups_per_step")
    if config.sft.data and train.kl_coef:
        raise InstarError(
            "the reference of train.kl_coef would be the model before sft.data: warm-start in a run of its own"
        )
    if config.sft.data and train.loop:
        raise InstarError("sft.data is for the stock loop; in train.loop, use instar.supervised_batches")
    if train.needs_automodel and (config.lora.rank or train.estimator == "gae"):
        raise InstarError("LoRA and gae need train.loader=transformers, with parallel sizes of 1")
    if train.load_balance_coef and train.context_parallel > 1:
        raise InstarError("train.load_balance_coef needs each sequence on one rank: set train.context_parallel=1")
    if config.eval.keep_best and not config.gives_rewards and not config.data.agents():
        raise InstarError("eval.keep_best needs rewards")
    if not train.steps and not config.sft.data:
        raise InstarError("train.steps=0 needs sft.data, or there is nothing to train")


def _check_idle_keys(config: Config) -> None:
    """A key that has no effect is most likely half of a change."""
    train = config.train
    if train.loop:  # a user's loop may read any key
        return
    if not config.agent.env:
        _require_defaults(config, ["agent.env_args"], without="agent.env")
    if not config.agent.overlong_buffer:
        _require_defaults(config, ["agent.overlong_penalty"], without="agent.overlong_buffer")
    if not config.data.rest_after:
        _require_defaults(config, ["data.rest_for"], without="data.rest_after")
    if not config.lora.rank:
        _require_defaults(config, ["lora.alpha", "lora.targets"], without="lora.rank")
    if not config.frozen.model:
        _require_defaults(config, ["frozen.replicas", "frozen.tensor_parallel", "frozen.vllm"], without="frozen.model")
    if train.estimator != "gae":
        gae_keys = ["train.gae_lambda", "train.value_coef", "train.value_lr"]
        _require_defaults(config, gae_keys, without="train.estimator=gae")
    if not train.kl_coef:
        _require_defaults(config, ["train.kl_estimator", "train.kl_target"], without="train.kl_coef")
    if not train.kl_target:
        _require_defaults(config, ["train.kl_horizon"], without="train.kl_target")
    if train.lr_decay == "constant":
        _require_defaults(config, ["train.lr_floor"], without="train.lr_decay")


def _require_defaults(config: Config, keys: list[str], without: str) -> None:
    defaults = Config(model=config.model)
    for key in keys:
        if get_value(config, key) != get_value(defaults, key):
            raise InstarError(f"{key} has no effect without {without}")


def _check_sources(data: DataConfig) -> None:
    agents = data.agents()
    for purpose in ("train", "eval"):
        sources = data.sources(purpose)
        names = [source.name for source in sources]
        for source in sources:
            if names.count(source.name) > 1:
                raise InstarError(f"two sources in data.{purpose} are called {source.name!r}: give each a name")
            if source.agent and source.agent != agents[source.name]:
                raise InstarError(f"the sources called {source.name!r} name different agents")
            if purpose == "eval" and source.weight != 1:
                raise InstarError("a source in data.eval takes no weight: each of its prompts is scored once")


def _check_limits(config: Config) -> None:
    rollout = config.rollout
    max_lag = config.train.max_lag
    if max_lag < (1 if rollout.ahead == "auto" else rollout.ahead):
        raise InstarError(f"train.max_lag={max_lag} would mask most tokens of rollout.ahead={rollout.ahead}")
    if rollout.max_length > config.engine.cache_tokens and config.engine.backend != "vllm":
        raise InstarError(f"rollout.max_length does not fit engine.cache_tokens={config.engine.cache_tokens}")


def _check_parallel_sizes(engine: EngineConfig, train: TrainConfig) -> None:
    if engine.backend == "builtin" and engine.needs_vllm:
        raise InstarError("the built-in engine has one rank and takes no engine.vllm: set engine.backend=vllm")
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
    if train.shares and train.distills:
        raise InstarError("a teacher scores only whole batches: leave train.shares out")
    if engine.vllm.get("enable_prefix_caching") is False and train.routing_replay:
        raise InstarError("vLLM reports experts only with prefix caching, and train.routing_replay needs them")


def _check_vllm_arguments(config: Config) -> None:
    for key in ("engine.vllm", "frozen.vllm"):
        for argument in get_value(config, key):
            if argument in _REFUSED_VLLM_ARGUMENTS:
                raise InstarError(f"{key}.{argument} cannot be set: {_REFUSED_VLLM_ARGUMENTS[argument]}")
