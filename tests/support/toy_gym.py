"""A Gymnasium environment with text spaces, registered on import."""

import gymnasium
from gymnasium.spaces import Text


class Repeat(gymnasium.Env):
    observation_space = action_space = Text(20)
    closed = 0

    def __init__(self, prize=1.0):
        self.prize = prize

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number = str(self.np_random.integers(10**6))
        return f"Say {self.number}", {}

    def step(self, action):
        is_right = action == self.number
        return "No <|im_end|>", self.prize if is_right else -0.25, is_right, False, {"right": is_right}

    def close(self):
        Repeat.closed += 1


gymnasium.register("Repeat-v0", Repeat, max_episode_steps=2)
