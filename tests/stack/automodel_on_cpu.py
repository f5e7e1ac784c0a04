"""Runs AutoModel, which asks for CUDA devices, on a CPU. As a program, it runs `ranks_program` so."""

import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

import ranks_program
from instar.policy import policy


def is_cuda(value):
    return type(value) is int or (isinstance(value, str | torch.device) and str(value).startswith("cuda"))


class CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = {key: "cpu" if key == "device" and is_cuda(v) else v for key, v in (kwargs or {}).items()}
        if func in (torch.Tensor.to, torch._C._nn._parse_to):
            args = ["cpu" if is_cuda(value) else value for value in args]
        return func(*args, **kwargs)


@contextlib.contextmanager
def automodel_anywhere():
    if torch.cuda.is_available():
        yield
        return
    import instar.policy.automodel  # noqa: F401  (its imports must see the real torch)

    with (
        CudaIsCpu(),
        mock.patch("torch.cuda.current_device", lambda: 0),
        mock.patch.object(policy, "_use_automodel", lambda loader, *_: loader == "automodel"),
        torch._dynamo.config.patch(disable=True),
    ):
        yield


if __name__ == "__main__":
    with automodel_anywhere():
        ranks_program.main()
