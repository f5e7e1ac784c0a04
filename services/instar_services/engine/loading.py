"""Makes the engine backend that the config asks for."""

import importlib

from instar.engines.interface import Engine
from instar_services.config import Config
from instar_services.config.backends import engine_backend


def load_engine(config: Config, host: str) -> Engine:
    """Loads the model into the built-in engine or vLLM. `host` is the address at which a push reaches the engine."""
    # Torch is imported here and not at the top, so that probes are answered during the seconds that it takes.
    importlib.import_module("instar_services.preload")
    from instar.engines.builtin.engine import BuiltinEngine
    from instar.models.loading import choose_device, choose_dtype, load_model
    from instar.models.settings import load_processor

    name = config.model.name
    settings = config.engine
    device = choose_device(config.model.device)
    dtype = choose_dtype(config.model.dtype, device)
    if engine_backend(config, on_gpu=device.type == "cuda") == "builtin":
        return BuiltinEngine(
            load_model(name, dtype, device),
            load_processor(name, config.model.processor_args),
            host=host,
            max_batch=settings.max_batch,
            cache_tokens=settings.cache_tokens,
            keeps_kv=settings.keep_kv,
            compiles=settings.compile,
        )

    from instar.engines.vllm.engine import VllmEngine

    return VllmEngine(
        name,
        dtype=str(dtype).removeprefix("torch."),
        max_length=config.rollout.max_length,
        host=host,
        keeps_kv=settings.keep_kv,
        experts=config.train.routing_replay is not False,
        arguments={
            "max_num_seqs": settings.max_batch,
            "tensor_parallel_size": settings.tensor_parallel,
            "data_parallel_size": settings.data_parallel,
            "enable_expert_parallel": settings.expert_parallel > 1,
            "mm_processor_kwargs": config.model.processor_args or None,
            **settings.vllm,
        },
    )
