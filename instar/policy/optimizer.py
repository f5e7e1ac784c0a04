"""AdamW whose state lies in host memory."""

from typing import Any

import torch


class OffloadedAdamW(torch.optim.AdamW):
    """Takes the same steps as AdamW. Only one parameter's moments are on the GPU at a time."""

    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        try:
            for group in groups:
                for parameter in group["params"]:
                    self.param_groups = [group | {"params": [parameter]}]
                    self._move_moments(parameter, parameter.device)
                    super().step()
                    self._move_moments(parameter, torch.device("cpu"))
        finally:
            self.param_groups = groups

    def _move_moments(self, parameter: torch.Tensor, device: torch.device) -> None:
        state = self.state.get(parameter, {})
        for name in state.keys() - {"step"}:
            state[name] = state[name].to(device)
