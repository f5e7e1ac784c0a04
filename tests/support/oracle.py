"""The stock update as docs/algorithms.md states it: plain Transformers in float64, a sequence and a token at a time.

It shares no code with Instar's packing, head or algorithms, so that the trainer can be checked against it.
"""

import math
import statistics
from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM

from shaped import as_sampled

CLIP_DEFAULTS = {"ppo_clip": (0.2, 0.2), "gspo": (3e-4, 4e-4), "cispo": (1.0, 4.0)}


@dataclass(frozen=True, order=True)
class Token:
    """A token that trains. They sort by time."""

    episode: int
    turn: int
    segment: int
    position: int


@dataclass
class Score:
    logprob: torch.Tensor
    entropy: torch.Tensor
    value: torch.Tensor


class Oracle:
    """For one batch. `start` holds the weights before its first update, by name."""

    def __init__(self, config, batch, start, teacher=None):
        self.train = config.train
        self.lora = config.lora
        self.model = plain_model(config.model.name)
        self.episodes = [episode for group in batch.groups for episode in group.episodes]
        self.group_of = [index for index, group in enumerate(batch.groups) for _ in group.episodes]
        self.tokens = sorted(self.trained_tokens(batch.version))
        with torch.no_grad():
            self.old = self.scores(self.model, start)
            self.reference = self.scores(self.model, {})
            self.teacher = self.scores(teacher, {}, temperature=1.0) if teacher else None
        self.value_targets = {}
        self.advantages = self.estimate_advantages()

    def trained_tokens(self, version):
        for index, episode in enumerate(self.episodes):
            for number, turn in enumerate(episode.turns):
                if self.train.mask_cut_replies and turn.finish == "length":
                    continue
                segment = episode.segments[turn.segment]
                for position in range(turn.start, turn.end):
                    is_young = version - segment.versions[position] <= self.train.max_lag
                    if is_young and segment.temperatures[position] > 0:
                        yield Token(index, number, turn.segment, position)

    def segment_of(self, token):
        return self.episodes[token.episode].segments[token.segment]

    def in_segment_of(self, token):
        return [other for other in self.tokens if (other.episode, other.segment) == (token.episode, token.segment)]

    def in_episode(self, episode):
        return [token for token in self.tokens if token.episode == episode]

    def scores(self, model, weights, temperature=None):
        """With `weights` in place of the model's own, and by default at the temperature of sampling."""
        replaced = self.merged(weights)
        outputs, scores = {}, {}
        for token in self.tokens:
            segment = self.segment_of(token)
            if id(segment) not in outputs:
                inputs = {"input_ids": torch.tensor(segment.token_ids)[None].long(), "output_hidden_states": True}
                outputs[id(segment)] = torch.func.functional_call(model, replaced, kwargs=inputs)
            output = outputs[id(segment)]
            logits = as_sampled(output.logits[0, token.position - 1], segment, token.position)
            logprobs = (logits / (temperature or float(segment.temperatures[token.position]))).log_softmax(-1)
            possible = logprobs[logprobs.isfinite()]
            value = torch.zeros(())
            if (head := weights.get("value_head")) is not None:
                value = output.hidden_states[-1][0, token.position - 1] @ head[:-1] + head[-1]
            entropy = -(possible.exp() * possible).sum()
            scores[token] = Score(logprobs[segment.token_ids[token.position]], entropy, value)
        return scores

    def merged(self, weights):
        if not self.lora.rank:
            return {name: weight for name, weight in weights.items() if name != "value_head"}
        merged = {}
        for layer in {name.partition(".lora_")[0] for name in weights if ".lora_" in name}:
            change = weights[f"{layer}.lora_B.default.weight"] @ weights[f"{layer}.lora_A.default.weight"]
            base = self.model.get_parameter(f"{layer}.weight")
            merged[f"{layer}.weight"] = base + self.lora.alpha / self.lora.rank * change
        return merged

    def estimate_advantages(self):
        estimator = self.train.estimator
        if estimator == "on_policy_distill":
            return {token: float(self.teacher[token].logprob - self.old[token].logprob) for token in self.tokens}
        if estimator == "gae":
            return {token: value for index in range(len(self.episodes)) for token, value in self.gae(index).items()}
        if not self.train.per_turn:
            by_episode = compared(estimator, [episode.reward for episode in self.episodes], self.group_of)
            return {token: by_episode[token.episode] for token in self.tokens}
        turns, returns, peers = [], [], []
        for index, episode in enumerate(self.episodes):
            for number in range(len(episode.turns)):
                turns.append((index, number))
                returns.append(sum(self.train.gamma**k * turn.reward for k, turn in enumerate(episode.turns[number:])))
                peers.append((self.group_of[index], number))
        by_turn = dict(zip(turns, compared(estimator, returns, peers), strict=True))
        return {token: by_turn[token.episode, token.turn] for token in self.tokens}

    def gae(self, episode):
        tokens = self.in_episode(episode)
        rewards = dict.fromkeys(tokens, 0.0)
        for number, turn in enumerate(self.episodes[episode].turns):
            if so_far := [token for token in tokens if token.turn <= number]:
                rewards[so_far[-1]] += turn.reward
        advantages = {}
        advantage = next_value = 0.0
        for token in reversed(tokens):
            value = float(self.old[token].value)
            surprise = rewards[token] + self.train.gamma * next_value - value
            advantage = surprise + self.train.gamma * self.train.gae_lambda * advantage
            advantages[token] = advantage
            self.value_targets[token] = advantage + value
            next_value = value
        return advantages

    def importance_weight(self, token):
        def log_ratio(each):
            return float(self.old[each].logprob) - float(self.segment_of(each).logprobs[each.position])

        log_ratios = [log_ratio(each) for each in self.in_segment_of(token)]
        geometric_mean = math.exp(statistics.mean(log_ratios))
        if not self.train.gate[0] <= geometric_mean <= self.train.gate[1]:
            return 0.0
        levels = {"token": math.exp(log_ratio(token)), "sequence": math.exp(sum(log_ratios))}
        ratio = levels.get(self.train.correction_level, geometric_mean)
        low, high = self.train.ratio_bounds
        modes = {
            "truncate": min(ratio, high),
            "clip": min(max(ratio, low), high),
            "mask": ratio * (low <= ratio <= high),
        }
        return modes[self.train.correction_mode]

    def policy_loss(self, token, now):
        train, advantage, logprob = self.train, self.advantages[token], now[token].logprob
        low, high = CLIP_DEFAULTS[train.loss]
        low = 1 - (low if train.clip_low is None else train.clip_low)
        high = 1 + (high if train.clip_high is None else train.clip_high)
        ratio = (logprob - self.old[token].logprob).exp()
        if train.loss == "cispo":
            return -ratio.detach().clamp(low, high) * advantage * logprob
        if train.loss == "gspo":  # the segment's ratio, with the token's gradient
            changes = [float(now[each].logprob.detach() - self.old[each].logprob) for each in self.in_segment_of(token)]
            ratio = math.exp(statistics.mean(changes)) * (logprob - logprob.detach()).exp()
        gain = min(advantage * ratio, advantage * ratio.clamp(low, high))
        if train.dual_clip and advantage < 0:
            gain = gain.clamp(min=advantage * train.dual_clip)
        return -gain

    def kl(self, token, now):
        ratio = (now[token].logprob - self.old[token].logprob).exp()
        gap = now[token].logprob - self.reference[token].logprob
        estimates = {"k1": ratio * gap, "k2": ratio.detach() * gap**2 / 2, "k3": ratio * ((-gap).exp() - 1 + gap)}
        return estimates[self.train.kl_estimator]

    def share_of_mean(self, token):
        if self.train.aggregation == "token_mean":
            return 1 / len(self.tokens)
        return 1 / len(self.in_episode(token.episode)) / len(self.episodes)

    def gradients(self, weights, minibatch):
        """Of one update's loss at these weights, after clipping."""
        train = self.train
        weights = {name: weight.clone().requires_grad_() for name, weight in weights.items()}
        now = self.scores(self.model, weights)
        total = 0
        for token in self.tokens:
            if self.group_of[token.episode] % train.minibatches != minibatch:
                continue
            weight = self.importance_weight(token)
            loss = weight * (self.policy_loss(token, now) + train.kl_coef * self.kl(token, now))
            if weight > 0:
                loss = loss - train.entropy_coef * now[token].entropy
            if self.value_targets:
                loss = loss + train.value_coef * (now[token].value - self.value_targets[token]) ** 2 / 2
            total = total + train.minibatches * self.share_of_mean(token) * loss
        total.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), train.max_grad_norm)
        return {name: weight.grad for name, weight in weights.items()}


def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64, attn_implementation="eager")


def compared(estimator, rewards, groups):
    """Each reward's advantage among those of its group."""
    if estimator == "reinforce":
        return compared("grpo", rewards, [0] * len(rewards))
    if estimator == "reinforce_baseline":
        centred = compared("dr_grpo", rewards, groups)
        return [each / statistics.stdev(centred) for each in centred]
    advantages = []
    for reward, group in zip(rewards, groups, strict=True):
        peers = [other for other, its_group in zip(rewards, groups, strict=True) if its_group == group]
        if len(set(peers)) == 1:
            advantages.append(0.0)
        elif estimator == "grpo":
            advantages.append((reward - statistics.mean(peers)) / statistics.stdev(peers))
        elif estimator == "dr_grpo":
            advantages.append(reward - statistics.mean(peers))
        else:
            assert estimator == "rloo"
            peers.remove(reward)
            advantages.append(reward - statistics.mean(peers))
    return advantages
