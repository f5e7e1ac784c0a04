"""The receiving end of a push, which vLLM mixes into each of its workers."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from instar.weights.shards import whole_tensors
from instar.weights.transfer import Receiver
from instar_protocol.codec import decode
from instar_protocol.errors import describe
from instar_protocol.messages import PushPlan, Staging


class WorkerExtension:
    def instar_stage(self: Any, encoded_plan: bytes, first_rank: int, host: str, staging: Staging) -> None:
        """On a thread, since vLLM runs no step during a call."""
        plan, rank = _join(self, encoded_plan, first_rank, host)
        self.instar_staging = self.instar_thread.submit(self.instar_receiver.stage, plan, rank, staging)

    def instar_staged(self: Any) -> bool | str | None:
        """None until it has ended, and then its result or its error."""
        if not self.instar_staging.done():
            return None
        return describe(error) if (error := self.instar_staging.exception()) else self.instar_staging.result()

    def instar_load_weights(self: Any, encoded_plan: bytes, first_rank: int, host: str) -> None:
        """Every rank receives every tensor, and vLLM's loaders keep that rank's share."""
        plan, rank = _join(self, encoded_plan, first_rank, host)
        staging, self.instar_staging = self.instar_staging, None
        if staging:  # it is still at work if another rank had no room
            staging.result()
        errors: list[RuntimeError] = []

        def tensors() -> Iterator[tuple[str, torch.Tensor]]:
            try:
                yield from whole_tensors(self.instar_receiver.receive(plan, rank))
            except RuntimeError as error:
                # vLLM must finish its reload, or its layers would count this one's tensors towards the next.
                errors.append(error)

        self.reload_weights(weights_iterator=tensors())
        if errors:
            raise errors[0]
        if self.device.type == "cpu":
            self.instar_repack()

    def instar_repack(self: Any) -> None:
        """CPU kernels read weights in a packed form, and vLLM's reload forgets to pack two kinds again."""
        tied = self.vllm_config.model_config.hf_text_config.tie_word_embeddings
        for name, module in self.get_model().named_modules():
            if name.endswith("lm_head") and tied:
                module.quant_method.process_weights_after_loading(module)
            elif isinstance(module, RoutedExperts):
                method: Any = module.quant_method
                method.moe_kernel.fused_experts.process_weights_after_loading(module)


def _join(worker: Any, encoded_plan: bytes, first_rank: int, host: str) -> tuple[PushPlan, int]:
    plan, parallel = decode(encoded_plan), worker.vllm_config.parallel_config
    assert isinstance(plan, PushPlan)
    if not hasattr(worker, "instar_receiver"):
        worker.instar_receiver, worker.instar_staging = Receiver(host, worker.device), None
        worker.instar_thread = ThreadPoolExecutor(1, "staging")
    return plan, first_rank + parallel.data_parallel_index * parallel.world_size + worker.rank % parallel.world_size
