"""vLLM's model classes and weight loaders in this process, with no engine around them."""

import contextlib
import os
import sys
import tempfile
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.distributed.parallel_state import destroy_distributed_environment, destroy_model_parallel
from vllm.model_executor.model_loader import get_model
from vllm.platforms import current_platform

from instar.engines.vllm.arguments import engine_arguments
from instar.engines.vllm.engine import VllmEngine
from instar.engines.vllm.reload import Reloader
from instar.engines.vllm.worker import WorkerExtension
from instar.models.loading import blank_model
from instar.weights.files import stored_shapes
from instar.weights.naming import CheckpointForm
from instar.weights.proof import checksum
from instar.weights.table import WeightTable

DEVICE = torch.device(current_platform.device_type)


ARGUMENTS = {"enforce_eager": True, "max_num_seqs": 16}
if torch.cuda.is_available():
    ARGUMENTS |= {"gpu_memory_utilization": 0.1, "kv_cache_memory_bytes": 2**30}


class InspectableWorker(WorkerExtension):
    def test_fingerprints(self):
        return fingerprints(self.get_model())


class InspectableEngine(VllmEngine):
    async def fingerprints(self):
        return (await self._llm.collective_rpc("test_fingerprints"))[0]


@contextlib.contextmanager
def inspectable_engine(folder, monkeypatch, worker=InspectableWorker, **settings):
    """A real engine in bfloat16, whose worker has this class."""
    monkeypatch.setattr("instar.engines.vllm.arguments.WORKER", f"{worker.__module__}.{worker.__name__}")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # the worker lives in the core's process, as on one GPU
    engine = InspectableEngine(folder, dtype="bfloat16", max_length=512, arguments=ARGUMENTS, **settings)
    try:
        yield engine
    finally:
        engine._llm.shutdown()


@contextlib.contextmanager
def vllm_model(folder, dtype="bfloat16"):
    """Yields the model as vLLM loads it from a folder, and vLLM's config."""
    arguments = {"enforce_eager": True, "enable_prefix_caching": False}
    config = engine_arguments(str(folder), dtype, 512, False, arguments).create_engine_config()
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as meeting:
        init_distributed_environment(1, 0, f"file://{meeting}/store", 0, current_platform.dist_backend)
        try:
            ensure_model_parallel_initialized(1, 1)
            with mock.patch("torch.accelerator.empty_cache"):  # as vLLM's CPU worker does
                model = get_model(vllm_config=config)
            yield model, config
        finally:
            destroy_model_parallel()
            destroy_distributed_environment()


def rehearse(model, config, folder):
    """Returns the reloader."""
    blank = blank_model(folder)
    reloader = Reloader(model, config, DEVICE)
    reloader.rehearse(WeightTable(blank, CheckpointForm(blank, stored_shapes(folder))).specs(torch.bfloat16))
    return reloader


@torch.no_grad()
def fingerprints(model):
    """Of each parameter's bits. A CPU hides a linear layer's weight in a function, so the identity draws that out."""
    tensors = dict(model.named_parameters())
    for name, module in model.named_modules():
        if hasattr(module, "cpu_linear"):
            width = getattr(module, "input_size_per_partition", None) or getattr(module, "input_size", None)
            identity = torch.eye(width or module.embedding_dim, dtype=module.weight.dtype)
            tensors[f"{name}.cpu_linear"] = module.cpu_linear(identity, module.weight, None)
    return {name: int(checksum(tensor)) for name, tensor in tensors.items()}
