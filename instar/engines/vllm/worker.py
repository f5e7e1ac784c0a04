"""The receiving end of a push, which vLLM mixes into each of its workers."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from instar.weights.shards import whole_tensors
from instar.weights.transfer import Receiver
from instar_protocol.codec import decode
from instar_protocol.messages import PushPlan


class WorkerExtension:
    def instar_load_weights(self: Any, encoded_plan: bytes, first_rank: int, host: str) -> None:
        """Every rank receives every tensor, and vLLM's loaders keep that rank's share."""
        plan, parallel = decode(encoded_plan), self.vllm_config.parallel_config
        assert isinstance(plan, PushPlan)
        rank = first_rank + parallel.data_parallel_index * parallel.world_size + self.rank % parallel.world_size
        if not hasattr(self, "instar_receiver"):
            self.instar_receiver = Receiver(host, self.device)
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
