"""Moves a model's weights: from the trainer to the engines in a push (a weight sync), and to and from files.

One push, step by step:

1. The trainer's rank 0 offers a version and its list of tensors (`Sender.offer`). The broadcaster answers with a
   `PushPlan`, which numbers the engines' ranks, and sends the same plan to each engine. Only such messages use the bus.
2. The trainer's rank 0 and all engine ranks form a process group over NCCL or gloo, or keep the last push's group.
3. The trainer gathers its weights into buckets of 32 MiB and broadcasts them (`Sender.send`). If every engine has a
   copy of the last version, the push is a delta: only the changed values travel, or with LoRA the adapters.
4. An engine rank with room receives the buckets into a second copy of the weights, while it goes on sampling
   (`Receiver.stage`). The engine then pauses and writes the weights into its model (`Receiver.load`). A rank with no
   room receives them during that pause.
5. Each engine rank proves the push. It checks every bucket against the trainer's checksum, reads its model back, and
   leaves a receipt in the trainer's key-value store, where the trainer collects it (`Sender.take_receipts`).

Read `sender` and `receiver` first. The other modules:

    transfer   what both ends share: joining the group, the second copy, the store's keys
    group      the process group, which survives a peer's death
    shards     how tensors lie in buckets
    deltas     a bucket's changes since the last version
    adapters   LoRA's adapters in buckets, and merging them at the engine
    proof      checksums, and reading a model back
    memory     free memory, and out-of-memory errors
    table      a model's weights under its checkpoint's names, also when they are fused or sharded
    cuts       where each checkpoint tensor lies inside a tensor in memory
    naming     the names and shapes that a checkpoint uses
    files      safetensors files
    ranks      the trainer's own processes
"""
