"""How a batch gets from rank 0 to the other ranks: whole, or as a share of its groups for each data-parallel rank."""

from collections import defaultdict

from instar.batch import Batch, BatchShare
from instar.run.commands import Coordinator, RankState
from instar.weights import ranks
from instar_protocol.messages import Group


def hand_out(coordinator: Coordinator, batch: Batch, shares: bool) -> None:
    """Gives each rank its `RankState.batch`. A batch with too few tasks to share out goes whole to all."""
    data_ranks = coordinator.local.policy.backbone.data_ranks
    if shares and 1 < data_ranks <= len({group.task_id for group in batch.groups}):
        coordinator.local.batch = batch
        coordinator.on_all_ranks(_take_share)
    else:
        coordinator.on_all_ranks(_take_whole, batch)


def deal(batch: Batch, count: int) -> list[Batch]:
    """Cuts a batch into shares that have about equally many groups, and take about equally long to train."""
    by_task = defaultdict(list)  # a task has a group for each player, and a run's records keep those together
    for group in batch.groups:
        by_task[group.task_id].append(group)

    hands: list[list[Group]] = [[] for _ in range(count)]
    for number, groups in enumerate(sorted(by_task.values(), key=_work, reverse=True)):
        lap, place = divmod(number, count)
        hands[-1 - place if lap % 2 else place] += groups  # to and fro, or the first rank would always get the largest

    shares = []
    first_group = 0
    for index, groups in enumerate(hands):
        share = BatchShare(index, count, first_group)
        shares.append(Batch(batch.step, batch.version, groups, batch.max_lag, share=share))
        first_group += len(groups)
    return shares


def trained_task_ids(local: RankState) -> list[str]:
    """Returns the tasks whose groups the loop has left in the latest batch, in order. Every rank must call."""
    task_ids = [group.task_id for group in local.batch.groups]
    by_share = local.policy.gather(task_ids) if local.batch.share else [task_ids]
    return list(dict.fromkeys(task_id for own in by_share for task_id in own))


def _work(groups: list[Group]) -> tuple[bool, int]:
    """Returns whether the rewards differ, since most loops skip a group if not, and about how many inputs it has."""
    is_varied = any(len({episode.reward for episode in group.episodes}) > 1 for group in groups)
    episodes = [episode for group in groups for episode in group.episodes]
    tokens = sum(len(segment.token_ids) for episode in episodes for segment in episode.segments)
    prompt_lengths = [episode.turns[0].start for episode in episodes if episode.turns]
    return is_varied, tokens - sum(prompt_lengths[1:])


def _take_whole(local: RankState, batch: Batch) -> None:
    local.batch = batch


def _take_share(local: RankState) -> None:
    """On rank 0, `local.batch` is the whole batch at first. Every rank must call."""
    backbone = local.policy.backbone
    data_rank_of = ranks.gather(backbone.data_rank)
    by_rank = []
    if ranks.rank() == 0:
        shares = deal(local.batch, backbone.data_ranks)
        by_rank = [shares[data_rank] for data_rank in data_rank_of]
    local.batch = ranks.scatter(by_rank)
