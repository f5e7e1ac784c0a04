"""The engine over vLLM.

In the engine service's process, `engine` drives vLLM, with `arguments` and `images` to translate settings and prompts.
In each of vLLM's worker processes, `worker` receives pushes, and `reload` loads and proves them with the help of
`tracing` and `layouts`.
"""
