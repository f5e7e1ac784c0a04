"""A new rollout scheme: a prompt that was hard last time gets four times the samples."""


def more_for_hard_prompts(run, prompts, *, samples, **settings):
    hard = {}

    def count(prompt):
        return 4 * samples if hard.get(str(prompt.content)) else samples

    for batch in run.batches(prompts, samples=count, **settings):
        for group in batch.groups:
            hard[str(group.prompt.content)] = max(episode.reward for episode in group.episodes) < 1
        yield batch
