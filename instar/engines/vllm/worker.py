"""The receiving end of a push, which vLLM mixes into each of its workers."""

import math
import re
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from vllm.config import set_current_vllm_config
from vllm.distributed import get_world_group
from vllm.model_executor.model_loader.reload.inplace import reload_weights

from instar.engines.vllm.reload import Reloader
from instar.weights.memory import describe_push_failure, free_bytes
from instar.weights.proof import WrongWeights, some_of
from instar.weights.receiver import Receiver
from instar.weights.shards import Pieces, whole_tensors
from instar_protocol.messages import PushPlan, Staging, TensorSpec

_GPU_HEADROOM = 2 * 2**30  # beside a staged copy, for NCCL's buffers and the tensor that is being loaded
_LAYER_WEIGHT = re.compile(r"(.*?\.\d+)\..*(weight|bias)")


class WorkerExtension:
    """The methods that `VllmEngine` calls on each worker. `self` is vLLM's worker.

    Arguments come as msgpack. Errors go back as text, since vLLM's executor can lose step after an exception.
    """

    def instar_start(self: Any, host: str, encoded_tensors: bytes, required: list[str]) -> str | None:
        """Rehearses a push of these tensors, and returns any error. Some rank must use each `required` tensor."""
        self.instar_pushes = _Pushes(self, host)
        tensors = msgspec.msgpack.decode(encoded_tensors, type=list[TensorSpec])
        return _error_of(self, self.instar_pushes.rehearse, tensors, required)

    def instar_stage(self: Any, encoded_plan: bytes, first_rank: int, staging: Staging) -> None:
        """Starts to receive a push beside the model."""
        self.instar_pushes.stage(msgspec.msgpack.decode(encoded_plan, type=PushPlan), first_rank, staging)

    def instar_staged(self: Any) -> bool | str | None:
        """Returns None while staging goes on. Then it returns whether there was room, or the error as text."""
        staging: Any = self.instar_pushes.staging
        if not staging.done():
            return None
        if error := staging.exception():
            return describe_push_failure(error)
        return staging.result()

    def instar_load_weights(self: Any, encoded_plan: bytes, first_rank: int) -> str | None:
        """Loads a push and returns any error. Each rank receives all tensors, and vLLM's loaders keep its share."""
        plan = msgspec.msgpack.decode(encoded_plan, type=PushPlan)
        return _error_of(self, self.instar_pushes.load, plan, first_rank)


def _error_of(worker: Any, work: Callable[..., None], *args: Any) -> str | None:
    """Runs `work` under the worker's vLLM config, and returns its error as text if it fails."""
    try:
        with set_current_vllm_config(worker.vllm_config):
            work(*args)
    except Exception as error:
        if worker.vllm_config.parallel_config.data_parallel_index:  # vLLM passes on only the first replica's result
            raise
        return describe_push_failure(error)
    return None


def _in_used_layers(names: list[str], used: list[str]) -> list[str]:
    """Returns the weights and biases among `names` that share a numbered layer with a `used` tensor.

    vLLM may leave out a whole layer of a vision tower, but no weight of a layer that it keeps.
    """
    layer_of = {name: match[1] for name in names if (match := _LAYER_WEIGHT.fullmatch(name))}
    used_layers = {layer_of.get(name) for name in used}
    return [name for name, layer in layer_of.items() if layer in used_layers]


class _Pushes:
    """What one worker keeps from push to push."""

    def __init__(self, worker: Any, host: str) -> None:
        self.staging: Future[bool] | None = None
        self._model = worker.get_model()
        self._config = worker.vllm_config
        self._device = worker.device
        parallel = self._config.parallel_config
        self._rank = parallel.data_parallel_index * parallel.world_size + worker.rank % parallel.world_size
        self._receiver = Receiver(host, self._device)
        self._reloader = Reloader(self._model, self._config, self._device)
        self._thread = ThreadPoolExecutor(1, "staging")  # vLLM runs no step during a call

    def rehearse(self, tensors: list[TensorSpec], required: list[str]) -> None:
        """Raises WrongWeights unless the ranks together use every value of each `required` tensor."""
        if self._config.model_config.quantization:
            return
        used = Counter[str]()
        try:
            used = self._reloader.rehearse(tensors)
        finally:  # the other ranks wait here, also if this one has failed
            world = get_world_group()
            used_by_rank = [used] * world.world_size
            dist.all_gather_object(used_by_rank, used, world.cpu_group)
        totals = sum(used_by_rank, Counter[str]())
        sizes = {spec.name: math.prod(spec.shape) for spec in tensors}
        if not all(used_by_rank):  # a rank has failed, and reports its own cause
            return
        required = required + _in_used_layers(list(sizes), used=list(totals))
        if unused := [name for name in required if totals[name] < sizes[name]]:
            raise WrongWeights(f"vLLM's loader would ignore all or part of {some_of(unused)}")

    def stage(self, plan: PushPlan, first_rank: int, staging: Staging) -> None:
        """Starts to receive a push on a thread of its own. `self.staging` gets the outcome."""
        rank = first_rank + self._rank
        self.staging = self._thread.submit(self._receiver.stage, plan, rank, staging, self._spare_gpu_bytes())

    def load(self, plan: PushPlan, first_rank: int) -> None:
        """Writes a push into the model, and leaves this rank's receipt."""
        staging = self.staging
        self.staging = None
        if staging:  # this rank is still receiving if another rank had no room
            staging.result()
        write = self._load_quantized if self._config.model_config.quantization else self._load_proved
        self._receiver.load(plan, first_rank + self._rank, write)

    def _load_proved(self, pieces: Pieces) -> None:
        self._reloader.load(whole_tensors(pieces))

    def _load_quantized(self, pieces: Pieces) -> None:
        """Uses vLLM's own reload, which quantizes each layer as it arrives. No pushed bits are left to read back."""
        errors: list[RuntimeError] = []

        def tensors() -> Any:
            try:
                yield from whole_tensors(pieces)
            except RuntimeError as error:
                # vLLM must finish its reload, or its layers would count this push's tensors towards the next.
                errors.append(error)

        reload_weights(self._config, self._model, tensors(), weights_path=None, is_checkpoint_format=True)
        if errors:
            raise errors[0]

    def _spare_gpu_bytes(self) -> int:
        """Returns the room for a staged copy. Free memory inside vLLM's share does not count: a batch may need it."""
        if self._device.type != "cuda":
            return 0
        total = torch.cuda.get_device_properties(self._device).total_memory
        outside_its_share = int(total * (1 - self._config.cache_config.gpu_memory_utilization))
        return min(outside_its_share, free_bytes(self._device)) - _GPU_HEADROOM
