"""AdamW whose state lies in host memory."""

from typing import Any

import torch


class OffloadedAdamW(torch.optim.AdamW):
    """Takes the same steps as AdamW. Only one parameter's moments are on the GPU at a time."""

    def step(self, closure: Any = None) -> Any:
        """Updates the parameters one by one. `closure` is ignored."""
        all_groups = self.param_groups
        try:
            for group in all_groups:
                for parameter in group["params"]:
                    self.param_groups = [group | {"params": [parameter]}]  # so that AdamW sees this parameter alone
                    self._move_moments(parameter, parameter.device)
                    super().step()
                    self._move_moments(parameter, torch.device("cpu"))
        finally:
            self.param_groups = all_groups

    def _move_moments(self, parameter: torch.Tensor, device: torch.device) -> None:
        state = self.state.get(parameter, {})
        for name in state.keys() - {"step"}:
            state[name] = state[name].to(device)
