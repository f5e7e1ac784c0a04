"""Trains each case of a folder for a step, on however many ranks run this. Results go beside the cases."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from instar import OffloadedAdamW, Policy
from instar.algorithms import policy_loss, token_mean
from instar.run.shares import deal
from instar.weights import ranks, shards


def train(folder, model, batch, max_tokens=4096, restore=None, offload=False, balance=False, shares=False, **settings):
    """Trains one step, saves the weights and a checkpoint in `folder`, and returns what the ranks saw.

    It uses SGD with a rate of 1, so that the saved weights show the gradient. The momentum is state to restore.
    """
    torch.manual_seed(0)
    policy = Policy.load(model, **{"dtype": "float32", "loader": "transformers"} | settings)
    optimizer = torch.optim.SGD(policy.parameters(), lr=1, momentum=0.5, foreach=False)
    if offload:  # with so large an epsilon, it too takes steps in proportion to the gradient
        optimizer = OffloadedAdamW(policy.parameters(), lr=100, eps=100, weight_decay=0, fused=True)
    if restore:
        policy.load_checkpoint(restore, optimizer)
    sizes = []
    own = deal(batch, policy.backbone.data_ranks)[policy.backbone.data_rank] if shares else batch
    for micro_batch in policy.pack(own, max_tokens=max_tokens):
        scores = policy.forward(micro_batch, entropy=policy.value_head is not None, load_balance=balance)
        logprobs = scores.logprobs
        loss = policy_loss(logprobs, micro_batch, own.rewards - 1.5, torch.ones_like(logprobs))
        if scores.values is not None:
            loss = loss + token_mean((scores.values - 1) ** 2 + scores.entropy, micro_batch)
        if balance:
            loss = loss + 10 * token_mean(scores.load_balance, micro_batch)
        loss.backward()
        sizes.append(micro_batch.layout.input_ids.numel() if len(logprobs) else 0)
    norm = policy.step(optimizer)
    policy.save(folder / "final")
    policy.save_checkpoint(folder / "checkpoint", optimizer)
    held = sum(getattr(p, "_local_tensor", p).numel() for p in policy.parameters())
    return {
        "norm": norm,
        "scores": policy.score(batch),
        "sizes": ranks.gather(sizes),
        "share": held / sum(p.numel() for p in policy.parameters()),
    }


def weights_in(folder):
    """Returns the weights that `train` saved in this folder."""
    return load_file(Path(folder) / "final" / "model.safetensors")


def place_of(rank, count):
    """Returns the environment variables that place a rank.

    With too few GPUs, all ranks take the first. NCCL allows that if each claims to be on a host of its own.
    """
    if 0 < torch.cuda.device_count() < count:
        apart = {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        return {"RANK": str(rank), "LOCAL_RANK": "0"} | apart
    return {"RANK": str(rank), "LOCAL_RANK": str(rank), "NCCL_SOCKET_IFNAME": "lo"}


def train_on_ranks(count, folder, cases, program=__file__, device="cpu"):
    """Runs `program` on `count` ranks. `cases` has `train`'s arguments by name, and the result has its results."""
    folder.mkdir(exist_ok=True)
    (folder / "cases").write_bytes(pickle.dumps(cases))
    shared = {
        "WORLD_SIZE": str(count),
        "OMP_NUM_THREADS": "1",
        "INSTAR_RENDEZVOUS": f"file://{folder}/store",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    if device == "cpu":
        shared["CUDA_VISIBLE_DEVICES"] = ""
    processes = [
        subprocess.Popen([sys.executable, program, folder], env=os.environ | shared | place_of(rank, count))
        for rank in range(count)
    ]
    try:
        assert [process.wait(240) for process in processes] == [0] * count
    finally:
        for process in processes:
            process.kill()
    return pickle.loads((folder / "results").read_bytes())


def main():
    """Runs one rank of `train_on_ranks`."""
    folder = Path(sys.argv[1])
    shards.BUCKET_BYTES = 10_000
    cases = pickle.loads((folder / "cases").read_bytes())
    results = {name: train(folder / name, **case) for name, case in cases.items()}
    if ranks.rank() == 0:
        (folder / "results").write_bytes(pickle.dumps(results))
    ranks.gather(None)  # no rank leaves before the results are written
    os._exit(0)


if __name__ == "__main__":
    main()
