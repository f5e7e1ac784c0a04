"""Settings that cannot work together, or cannot change when a run resumes."""

import operator
from typing import Any

from instar_protocol.errors import InstarError
from instar_protocol.subjects import check_name
from instar_services.config.schema import Config, EngineConfig, TrainConfig

_COMPARING = ("grpo", "dr_grpo", "rloo", "reinforce_baseline")  # estimators that need a group
# Keys that name one of these, or a user's function as "file.py:name".
FUNCTIONS = {
    "train.estimator": (*_COMPARING, "reinforce", "gae", "on_policy_distill"),
    "train.loss": ("ppo_clip", "gspo", "cispo"),
    "rollout.filter": ("none", "varied_scores"),
}
_FIXED_ON_RESUME = ("run.seed", "model.name", "data.prompt_key", "sft.data", "lora.rank", "lora.alpha", "lora.targets")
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


def check_together(config: Config) -> None:
    rollout, train = config.rollout, config.train
    check_name(config.run.name, "run.name")
    rollout.sampling().checked()
    _check_algorithm(config)
    _check_idle_keys(config)
    _check_sources(config)
    if train.max_lag < rollout.ahead:
        raise InstarError(f"train.max_lag={train.max_lag} would mask most tokens of rollout.ahead={rollout.ahead}")
    if rollout.max_length > config.engine.cache_tokens and config.engine.backend != "vllm":
        raise InstarError(f"rollout.max_length does not fit engine.cache_tokens={config.engine.cache_tokens}")
    _check_parallel_sizes(config.engine, train)
    if config.frozen.model:
        _check_parallel_sizes(config.for_frozen().engine, train)
    for section in ("engine", "frozen"):
        for argument in getattr(config, section).vllm.keys() & _NOT_PASSED_ON:
            raise InstarError(f"{section}.vllm.{argument} cannot be set: {_NOT_PASSED_ON[argument]}")
    if config.eval.every and not config.data.eval:
        raise InstarError("eval.every needs data.eval")
    if config.bus.url and "@" in config.bus.url:
        raise InstarError("bus.url is saved with the run, so it must hold no secret: set INSTAR_BUS_TOKEN")


def _check_sources(config: Config) -> None:
    data, agents = config.data, config.data.agents()
    for key, sources in {"data.train": data.sources("train"), "data.eval": data.sources("eval")}.items():
        for source in sources:
            if [other.name for other in sources].count(source.name) > 1:
                raise InstarError(f"two sources in {key} are called {source.name!r}: give each a name")
            if source.agent and source.agent != agents[source.name]:
                raise InstarError(f"the sources called {source.name!r} name different agents")
            if key == "data.eval" and source.weight != 1:
                raise InstarError("a source in data.eval takes no weight: each of its prompts is scored once")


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
    if engine.vllm.get("enable_prefix_caching") is False and train.routing_replay:
        raise InstarError("vLLM reports experts only with prefix caching, and train.routing_replay needs them")


def _check_algorithm(config: Config) -> None:
    rollout, train = config.rollout, config.train
    for key, names in FUNCTIONS.items():
        if (value := operator.attrgetter(key)(config)) not in names and ":" not in value:
            raise InstarError(f"{key} cannot be {value!r}: expected {', '.join(names)} or file.py:function")
    for key in ("gate", "ratio_bounds"):
        if not (band := getattr(train, key))[0] <= 1 <= band[1] or band[0] == band[1]:
            raise InstarError(f"train.{key} must be a band around 1, not {list(band)}")
    by_token = train.estimator in ("gae", "on_policy_distill")
    clashes = {
        f"rollout.samples_per_prompt must be 2 or more: {train.estimator} compares the samples of a prompt": (
            rollout.samples_per_prompt < 2 and train.estimator in _COMPARING and not train.loop
        ),
        "rollout.filter=varied_scores needs rewards, and two samples of each prompt": (
            rollout.filter == "varied_scores" and (rollout.samples_per_prompt < 2 or not config.agent.path)
        ),
        "on_policy_distill needs a teacher in frozen.model": train.distills and not config.frozen.model,
        f"train.per_turn has no effect on {train.estimator}": train.per_turn and by_token,
        "train.gamma needs train.per_turn or the estimator gae": (
            train.gamma != 1 and not train.per_turn and train.estimator != "gae"
        ),
        "train.dual_clip needs train.loss=ppo_clip": train.dual_clip and train.loss in ("gspo", "cispo"),
        "train.minibatches must not pass rollout.groups_per_step": train.minibatches > rollout.groups_per_step,
        "the reference of train.kl_coef would be the model before sft.data: warm-start in a run of its own": (
            train.kl_coef and config.sft.data
        ),
        "sft.data is for the stock loop; in train.loop, use instar.supervised_batches": config.sft.data and train.loop,
        "LoRA and gae need train.loader=transformers, with parallel sizes of 1": (
            (config.lora.rank or train.estimator == "gae") and train.needs_automodel
        ),
        "train.steps=0 needs sft.data, or there is nothing to train": not (train.steps or config.sft.data),
    }
    for problem, holds in clashes.items():
        if holds:
            raise InstarError(problem)


def _check_idle_keys(config: Config) -> None:
    """A key that has no effect is most likely half of a change."""
    train, defaults = config.train, Config(model=config.model)
    needs: dict[str, tuple[Any, ...]] = {
        "lora.rank": (config.lora.rank, "lora.alpha", "lora.targets"),
        "frozen.model": (config.frozen.model, "frozen.replicas", "frozen.tensor_parallel", "frozen.vllm"),
        "train.estimator=gae": (train.estimator == "gae", "train.gae_lambda", "train.value_coef", "train.value_lr"),
        "train.kl_coef": (train.kl_coef, "train.kl_estimator"),
        "train.lr_decay": (train.lr_decay != "constant", "train.lr_floor"),
    }
    for need, (is_met, *keys) in needs.items():
        for key in keys:
            if not (is_met or train.loop) and operator.attrgetter(key)(config) != operator.attrgetter(key)(defaults):
                raise InstarError(f"{key} has no effect without {need}")


def check_resume(config: Config, earlier: Config, step: int) -> None:
    if config.train.steps < step and not config.train.loop:
        raise InstarError(f"{config.run.dir} has had {step} steps, which is more than train.steps")
    was, now = _fixed_settings(earlier), _fixed_settings(config)
    for key in was:
        if was[key] != now.get(key):
            raise InstarError(
                f"{config.run.dir} cannot resume: it ran with {key}={was[key]!r}. Set that, or another run.dir"
            )


def _fixed_settings(config: Config) -> dict[str, object]:
    fixed = {key: operator.attrgetter(key)(config) for key in (*_FIXED_ON_RESUME, "data.shuffle")}
    weights = [source.weight for source in config.data.sources("train")]
    if len(weights) > 1:  # the end of one source changes whose turn it is
        fixed |= {"data.train's weights": weights, "data.epochs": config.data.epochs}
    return fixed
