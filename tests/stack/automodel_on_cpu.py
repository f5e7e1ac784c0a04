"""Runs AutoModel, which asks for CUDA devices, on a CPU. As a program, it runs `ranks_program` so."""

import contextlib
from unittest import mock

import torch
from nemo_automodel.components.attention.flex_attention import FlexAttention
from nemo_automodel.components.distributed.context_parallel import utils
from nemo_automodel.components.distributed.context_parallel.sharder import round_robin_local_indices
from nemo_automodel.components.models.common.utils import BackendConfig
from torch.distributed.nn.functional import all_gather as torch_all_gather
from torch.overrides import TorchFunctionMode

import ranks_program
from instar.policy import automodel, policy  # noqa: F401  (AutoModel's imports must see the real torch)


def is_cuda(value):
    return type(value) is int or (isinstance(value, str | torch.device) and str(value).startswith("cuda"))


class CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = {key: "cpu" if key == "device" and is_cuda(v) else v for key, v in (kwargs or {}).items()}
        if func in (torch.Tensor.to, torch._C._nn._parse_to):
            args = ["cpu" if is_cuda(value) else value for value in args]
        return func(*args, **kwargs)


def all_gather(tensor, group):
    """Over gloo, torch's backward pass is right only for gradients that are contiguous."""
    parts = torch_all_gather(tensor, group)
    for part in parts:
        if part.requires_grad:
            part.register_hook(torch.Tensor.contiguous)
    return parts


@contextlib.contextmanager
def plain_ring(cp_mesh, cp_buffers, cp_seq_dims, **_):
    """What torch's context parallelism does with CUDA kernels: cut the inputs, and attend across the cuts."""
    mine = round_robin_local_indices(cp_mesh, cp_buffers[0].shape[1])
    everyones = torch.cat(all_gather(mine, cp_mesh.get_group()))
    for buffer, dim in zip(cp_buffers, cp_seq_dims, strict=True):
        buffer.data = buffer.index_select(dim, mine)
    attend = torch.nn.functional.scaled_dot_product_attention

    def across(query, key, value, attn_mask=None, is_causal=True, **rest):
        key, value = (torch.cat(all_gather(t.contiguous(), cp_mesh.get_group()), 2) for t in (key, value))
        return attend(query, key, value, everyones <= mine[:, None], **rest)

    with mock.patch("torch.nn.functional.scaled_dot_product_attention", across):
        yield


def plain_flex(query, key, value, block_mask, enable_gqa, return_lse):
    """What FlexAttention computes, for it has no backward pass on a CPU."""
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    places = torch.arange(query.shape[2])
    scores = (query @ key.mT).float() / query.shape[-1] ** 0.5
    scores = scores.masked_fill(~block_mask.mask_mod(0, 0, places[:, None], places), -torch.inf)
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)


@contextlib.contextmanager
def automodel_anywhere():
    if torch.cuda.is_available():
        yield
        return
    with (
        CudaIsCpu(),
        mock.patch("torch.distributed.nn.functional.all_gather", all_gather),
        mock.patch.object(utils, "create_context_parallel_ctx", plain_ring),
        mock.patch.dict(BackendConfig.__init__.__kwdefaults__, dispatcher="deepep"),  # as where deep_ep imports
        mock.patch.object(FlexAttention, "flex_attn", plain_flex),
        mock.patch("torch.cuda.current_device", lambda: 0),
        mock.patch.object(policy, "_use_automodel", lambda loader, *_: loader == "automodel"),
        torch.compiler.set_stance("force_eager"),
    ):
        yield


if __name__ == "__main__":
    with automodel_anywhere():
        ranks_program.main()
