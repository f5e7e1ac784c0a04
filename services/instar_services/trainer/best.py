"""`eval.keep_best`: keeps the model of the best evaluation so far."""

import json
import logging
from collections import deque

import instar
from instar.records import run_files
from instar.records.findings import MAX_FAILED_SHARE
from instar.records.metrics_file import Line
from instar.weights import ranks
from instar_protocol.seeds import derive_seed
from instar_services.config import Config
from instar_services.config.changes import agent_digest
from instar_services.config.sources import evaluation_prompts
from instar_services.launch.run_folder import BEST, TRAINING_RECORD, read_json

log = logging.getLogger("instar.trainer")

_RECORDED = ("step", "eval_reward", "eval_reward_stderr", "eval_episodes", "eval_failed_episodes")


class BestModel:
    """Decides when to replace `best/`. A restarted run competes with the model that is there. Every rank must call."""

    def __init__(self, run: instar.Run, config: Config) -> None:
        self._run_folder = run.dir
        self._folder = run.dir / BEST
        self._evaluation = _evaluation_digest(config) if ranks.rank() == 0 else ""
        self._best = ranks.broadcast(self._stored_record() if ranks.rank() == 0 else None)

    def offer(self, policy: instar.Policy) -> None:
        """Saves the policy if the evaluation that it has just had is the best. Of equal models, the earlier stays."""
        record = ranks.broadcast(self._latest_record() if ranks.rank() == 0 else None)
        if self._best is None or _merit(record) > _merit(self._best):
            policy.save(self._folder, replace=True, files={TRAINING_RECORD: json.dumps(record).encode()})
            self._best = record

    def _latest_record(self) -> Line:
        [line] = deque(run_files.read_metrics(self._run_folder), maxlen=1)
        return {name: line.get(name) for name in _RECORDED} | {"evaluation": self._evaluation}

    def _stored_record(self) -> Line | None:
        record = read_json(self._folder / TRAINING_RECORD)
        if record is None or record["evaluation"] == self._evaluation:
            return record
        aside = self._folder.with_name(f"{BEST}-{record['evaluation']}-step-{record['step']}")
        if not aside.exists():
            self._folder.rename(aside)
        log.warning("the evaluation has changed, so its rewards start anew. The best model so far is in %s", aside)
        return None


def _merit(record: Line) -> tuple[bool, float]:
    """The reward leaves out failed episodes. So an evaluation with many of those beats none that has few."""
    failed = record["eval_failed_episodes"]
    return failed < MAX_FAILED_SHARE * (failed + record["eval_episodes"]), record["eval_reward"]


def _evaluation_digest(config: Config) -> str:
    """Two held-out rewards can be compared only if this is equal."""
    prompts = [(prompt.content, prompt.label) for prompt in evaluation_prompts(config)]
    sampling = config.rollout.sampling(config.eval.temperature).checked()
    settings = (config.model.name, config.rollout.max_length, config.eval.opponent)
    seed = derive_seed(prompts, sampling, settings, agent_digest(config))
    return f"{seed:016x}"[-8:]
