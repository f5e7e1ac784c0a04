"""The engines that sample replies: token ids in; token ids, log-probs and policy versions out.

`interface.Engine` says what an engine does. `builtin` and `vllm` each implement it.
"""
