"""The agent pool: takes tasks, has its workers play their episodes, and publishes each group.

Users' code never runs in the pool's own process, so an agent that crashes or blocks cannot take the service down.

    service.py   In the pool's process: turns each task into a group
    workers.py   In the pool's process: gives episodes to workers, and replaces a worker that fails
    link.py      The messages between the pool and a worker
    worker.py    In a worker's process: plays episodes
    loading.py   In a worker's process: loads the agent files and the tokenizer
"""
