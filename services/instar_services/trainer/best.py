"""`eval.keep_best`: keeps the model of the best evaluation so far."""

import json
import logging

import instar
from instar.weights import ranks
from instar_protocol.seeds import derive_seed
from instar_services.config import Config
from instar_services.config.changes import agent_digest
from instar_services.config.sources import evaluation_prompts
from instar_services.launch.run_folder import BEST, TRAINING_RECORD, read_json

log = logging.getLogger("instar.trainer")


class BestModel:
    """Decides when to replace `best/`. A resumed run competes with the model that is there. Every rank must call."""

    def __init__(self, run: instar.Run, config: Config, resumed: bool) -> None:
        self._folder = run.dir / BEST
        self._evaluation = _evaluation_digest(config) if ranks.rank() == 0 else ""
        self._reward: float | None = ranks.broadcast(self._stored_reward() if resumed and ranks.rank() == 0 else None)

    def offer(self, policy: instar.Policy, step: int, reward: float) -> None:
        """Saves the policy if its held-out reward is the highest so far. Of equal models, the earlier stays."""
        if self._reward is not None and reward <= self._reward:
            return
        record = {"step": step, "eval_reward": reward, "evaluation": self._evaluation}
        policy.save(self._folder, replace=True, files={TRAINING_RECORD: json.dumps(record).encode()})
        self._reward = reward

    def _stored_reward(self) -> float | None:
        record = read_json(self._folder / TRAINING_RECORD)
        if record is None:
            return None
        if record["evaluation"] == self._evaluation:
            return record["eval_reward"]
        aside = self._folder.with_name(f"{BEST}-{record['evaluation']}-step-{record['step']}")
        if not aside.exists():
            self._folder.rename(aside)
        log.warning("the evaluation has changed, so its rewards start anew. The best model so far is in %s", aside)
        return None


def _evaluation_digest(config: Config) -> str:
    """Two held-out rewards can be compared only if this is equal."""
    prompts = [(prompt.content, prompt.label) for prompt in evaluation_prompts(config)]
    sampling = config.rollout.sampling(config.eval.temperature).checked()
    seed = derive_seed(prompts, sampling, config.rollout.max_length, config.eval.opponent, agent_digest(config))
    return f"{seed:016x}"[-8:]
