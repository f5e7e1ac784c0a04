"""Says in words what is wrong with a run. It reads only the run's metrics, so a live run and its report agree.

Each check looks at the latest steps, and returns a sentence with the figure and the remedy, or else "".
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from instar.records.metrics_file import Line

MAX_FAILED_SHARE = 0.2
_FEWEST_FAILURES = 4
_FEW_STEPS = 3
_SOME_STEPS = 5
_MANY_STEPS = 20
_MOST_STEPS = 50
_LEAST_UNIFORM_SHARES = {10: 1.0, _MANY_STEPS: 0.97}  # by steps, after the start. A few can lack a signal by chance.
# A run may start with long replies and learn to be brief. So a lower share must last longer.
_MAX_CUT_SHARES = {_FEW_STEPS: 0.95, 10: 0.75, _MANY_STEPS: 0.5}
# In nats a token. Entropy also falls in a sound run, so low entropy needs another sign.
_LOW_ENTROPY = 0.1
_NO_ENTROPY = 0.005
_ENTROPY_FALL = 10  # times
_MAX_WAITING_SHARE = 0.8
_FEWEST_WAITING_SECONDS = 10.0
_CLEAR_CHANGE = 2  # standard errors

_REMEDY_FOR_FAILURE = {
    "agent_error": "Read the traceback in the report. If a reply causes it, catch the error and give a low reward",
    "bad_reward": "A reward function raised, or a reward is no finite number: read the error in the report",
    "engine_error": "Read the engines' logs",
    "limit": 'Raise the limit, or set agent.limit_reward to "lowest"',
    "no_reward": "Let some function in agent.rewards score each episode",
    "prompt_too_long": "Raise rollout.max_length",
    "timeout": "Raise agent.timeout",
    "worker_lost": "Raise agent.memory_gb, or read in the agent pool's log what ended its worker",
}


@dataclass(frozen=True)
class RunFinding:
    """One thing that is wrong with a run, and the step at which that showed."""

    step: int
    title: str
    text: str

    def __str__(self) -> str:
        return f"step {self.step}: {self.title}. {self.text}"


class Findings:
    """Follows a run's lines of metrics, and makes each kind of finding at most once.

    Attributes:
        found: The findings so far, in order.
    """

    def __init__(self, earlier: Iterable[Line] = ()) -> None:
        self.found: list[RunFinding] = []
        self._first_steps: list[Line] = []
        self._latest_steps: deque[Line] = deque(maxlen=_MOST_STEPS)
        self._evaluations = 0
        self._best_evaluation: Line | None = None
        self._steps_after_best: list[Line] = []  # the first few, whose batches came from about the best weights
        for line in earlier:
            self.add(line)

    def add(self, line: Line) -> list[RunFinding]:
        """Takes the next line, and returns the findings that are new."""
        line = {name: value for name, value in line.items() if value is not None and math.isfinite(value)}
        texts = {}
        if "reward" in line:
            texts = self._check_step(line)
        elif "eval_reward_stderr" in line and "eval_reward" in line:
            texts = {"reward rises while held-out reward falls": self._check_evaluation(line)}
        known = {finding.title for finding in self.found}
        new = [RunFinding(line["step"], title, text) for title, text in texts.items() if text and title not in known]
        self.found += new
        return new

    def _check_step(self, line: Line) -> dict[str, str]:
        self._latest_steps.append(line)
        if len(self._first_steps) < _FEW_STEPS:
            self._first_steps.append(line)
        if len(self._steps_after_best) < _SOME_STEPS:
            self._steps_after_best.append(line)
        steps = list(self._latest_steps)
        return {
            "many episodes fail": _many_failures(steps[-_SOME_STEPS:]),
            "no group has a signal": _no_signal(steps),
            "most replies are cut": _cut_replies(steps),
            "entropy has collapsed": _collapsed_entropy(self._first_steps, steps),
            "the trainer mostly waits": _waiting(steps, "wait_seconds", "It waited for episodes", _why_trainer_waits),
            "the engines mostly wait": _waiting(steps, "idle_seconds", "They had no task", _why_engines_wait),
        }

    def _check_evaluation(self, line: Line) -> str:
        self._evaluations += 1
        best = self._best_evaluation
        if best is None or line["eval_reward"] >= best["eval_reward"]:
            self._best_evaluation = line
            self._steps_after_best = []
            return ""
        count = min(_SOME_STEPS, (line["step"] - best["step"]) // 2)
        luck = math.sqrt(math.log(self._evaluations - 1))  # the best of many is partly luck, in standard errors
        error = math.hypot(best["eval_reward_stderr"], line["eval_reward_stderr"])
        if count < 1 or best["eval_reward"] - line["eval_reward"] <= (_CLEAR_CHANGE + luck) * error:
            return ""
        return _overfitting(best, line, self._steps_after_best[:count], list(self._latest_steps)[-count:])


def _values(steps: Sequence[Line], name: str, count: int) -> list[float]:
    """Returns a metric of each of the last `count` steps, or nothing unless there are so many and all have it."""
    values = [line[name] for line in steps[-count:] if name in line]
    return values if len(values) == count else []


def _total(steps: Sequence[Line], name: str) -> float:
    return sum(line.get(name, 0) for line in steps)


def _many_failures(steps: list[Line]) -> str:
    failed = _total(steps, "failed_episodes")
    total = failed + _total(steps, "episodes") + _total(steps, "filtered_episodes")
    if failed < max(_FEWEST_FAILURES, MAX_FAILED_SHARE * total):
        return ""
    text = (
        f"Of the last {total:.0f} episodes, {failed:.0f} failed. The reward and the gradient come from the others "
        "alone, so both are biased if failing depends on the reply."
    )
    reasons = Counter({reason: _total(steps, f"failures/{reason}") for reason in _REMEDY_FOR_FAILURE})
    [(commonest, count)] = reasons.most_common(1)
    if count:
        text += f" The commonest reason is {commonest}, {count} times. {_REMEDY_FOR_FAILURE[commonest]}."
    return text


def _no_signal(steps: list[Line]) -> str:
    is_start = len(steps) <= _FEW_STEPS
    for count, least in ({_FEW_STEPS: 1.0} if is_start else _LEAST_UNIFORM_SHARES).items():
        shares = _values(steps, "uniform_groups", count)
        latest = steps[-count:]
        # A teacher, a value head or rewards by turn can teach from equal rewards, and then there is a loss.
        uniform = [line for line in latest if line.get("uniform_groups") == 1]
        has_other_signal = any(line.get("loss") or line.get("reverse_kl") for line in uniform)
        if shares and fmean(shares) >= least and not has_other_signal:
            return (
                f"For {count} steps all samples of a prompt got the same reward in {fmean(shares):.0%} of the groups, "
                f"so comparing them teaches nothing. The mean reward is {_total(latest, 'reward') / count:.3g}. "
                "If that surprises you, check the reward and the labels with `instar try --reply`. If the prompts "
                "are too easy, change data.train. If too hard, raise rollout.samples_per_prompt, or "
                "warm-start with sft.data."
            )
    return ""


def _cut_replies(steps: list[Line]) -> str:
    for count, limit in _MAX_CUT_SHARES.items():
        shares = _values(steps, "cut_replies", count)
        if shares and fmean(shares) > limit:
            return (
                f"In the last {count} steps, {fmean(shares):.0%} of the replies ended at their token limit. A reply "
                f"had {_total(steps[-count:], 'reply_tokens') / count:.0f} tokens on average. Raise "
                "rollout.max_new_tokens and perhaps rollout.max_length, or reward brevity with agent.overlong_buffer."
            )
    return ""


def _collapsed_entropy(first_steps: list[Line], steps: list[Line]) -> str:
    at_first = _values(first_steps, "entropy", _FEW_STEPS)
    now = _values(steps, "entropy", _FEW_STEPS)
    low = min(_LOW_ENTROPY, fmean(at_first) / _ENTROPY_FALL) if at_first else 0
    if not now or fmean(now) >= low:
        return ""
    is_gone = fmean(_values(steps, "entropy", _SOME_STEPS) or [math.inf]) < _NO_ENTROPY
    has_lasted = fmean(_values(steps, "entropy", _MOST_STEPS) or [math.inf]) < low
    has_gained = _total(steps[-_FEW_STEPS:], "reward") > _total(first_steps, "reward")
    if has_gained and not is_gone and not has_lasted:
        return ""
    return (
        f"It fell from {fmean(at_first):.3g} to {fmean(now):.2g} nats a token, so the policy hardly explores any more. "
        "Unless the task is solved, lower train.lr, or set train.entropy_coef or train.kl_coef."
    )


def _waiting(steps: list[Line], metric: str, what: str, advise: Callable[[list[Line]], str]) -> str:
    """An evaluation's time counts in a step's seconds, and so can only hide a wait."""
    steps = [line for line in steps[-_MANY_STEPS:] if line["step"] > 1]  # nothing can be sampled ahead of the first
    shares = [line.get(metric, 0) / line["seconds"] for line in steps if line.get("seconds")]
    if len(shares) < _SOME_STEPS or _total(steps, metric) < _FEWEST_WAITING_SECONDS:
        return ""
    share = min(1, median(shares))  # a mean would blame the settings for one outage
    if share < _MAX_WAITING_SHARE:
        return ""
    return f"{what} in {share:.0%} of a typical step's time, over the last {len(steps)} steps. {advise(steps)}"


def _why_trainer_waits(steps: list[Line]) -> str:
    agent = _total(steps, "episode_agent_seconds")
    model = _total(steps, "episode_queue_seconds") + _total(steps, "episode_sampling_seconds")
    if agent > model:
        return (
            f"An episode spends {agent / (agent + model):.0%} of its time in the agent's own code. Raise rollout.ahead "
            "so that more episodes run at once, and agent.workers if that code needs the CPU."
        )
    return 'Raise engine.replicas, or set rollout.ahead to "auto" so that the engines have more to do at once.'


def _why_engines_wait(steps: list[Line]) -> str:
    if _total(steps, "push_seconds") > _total(steps, "train_seconds"):
        return "Most of a step is the push of the weights. Raise rollout.groups_per_step, to push less often."
    return "Most of a step is the update. Raise train.ranks, or lower engine.replicas."


def _overfitting(best: Line, latest: Line, steps_then: list[Line], steps_now: list[Line]) -> str:
    """Given that held-out reward has fallen from the best evaluation to the latest, checks the training reward."""
    if not steps_then:
        return ""
    then, error_then = _mean_reward(steps_then)
    now, error_now = _mean_reward(steps_now)
    if now - then <= _CLEAR_CHANGE * math.hypot(error_then, error_now):
        return ""
    return (
        f"Since step {best['step']}, the training reward rose from {then:.3g} to {now:.3g}, and held-out reward fell "
        f"from {best['eval_reward']:.3g} to {latest['eval_reward']:.3g}. The policy overfits its prompts or exploits "
        "its reward: read its latest episodes. Add to data.train, set train.kl_coef, and set eval.keep_best."
    )


def _mean_reward(steps: list[Line]) -> tuple[float, float]:
    """Returns the steps' mean reward, and its standard error."""
    errors = [line.get("reward_std", 0) / math.sqrt(line.get("episodes", 1)) for line in steps]
    return _total(steps, "reward") / len(steps), math.hypot(*errors) / len(steps)
