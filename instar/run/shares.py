"""How a batch gets from rank 0 to the other ranks: whole, or as a share of its groups for each data-parallel rank."""

from instar.batch import Batch, BatchShare
from instar.run.commands import Coordinator, RankState
from instar.weights import ranks
from instar_protocol.messages import Group


def hand_out(coordinator: Coordinator, batch: Batch, shares: bool, minibatches: int = 1) -> None:
    """Gives each rank its `RankState.batch`. A batch with too few groups to share out goes whole to all."""
    if shares and 1 < coordinator.local.policy.backbone.data_ranks <= len(batch.groups):
        coordinator.local.batch = batch
        coordinator.on_all_ranks(_take_share, minibatches)
    else:
        coordinator.on_all_ranks(_take_whole, batch)


def deal(batch: Batch, count: int, minibatches: int = 1) -> list[Batch]:
    """Cuts a batch into shares that have about equally many groups, and about as much to train in each minibatch."""
    works = [_work(group) for group in batch.groups]
    in_order = sorted(range(len(works)), key=lambda number: (number % minibatches, works[number]), reverse=True)
    hands: list[list[int]] = [[] for _ in range(count)]
    for turn, number in enumerate(in_order):
        lap, place = divmod(turn, count)
        hands[-1 - place if lap % 2 else place].append(number)  # to and fro, or the first rank would get each largest

    shares = []
    for index, numbers in enumerate(map(sorted, hands)):
        groups = [batch.groups[number] for number in numbers]
        shares.append(Batch(batch.step, batch.version, groups, batch.max_lag, share=BatchShare(index, count, numbers)))
    return shares


def trained_task_ids(coordinator: Coordinator, whole: Batch) -> list[str]:
    """Returns the tasks whose groups the loop has left in the latest batch, in the whole batch's order."""
    task_ids = list(dict.fromkeys(group.task_id for group in whole.groups))  # a task has a group for each player
    if not coordinator.local.batch.share:
        return task_ids
    left = coordinator.on_all_ranks(_tasks_in_all_shares)
    return [task_id for task_id in task_ids if task_id in left]


def _work(group: Group) -> tuple[bool, int]:
    """Returns whether the rewards differ, since most loops skip a group if not, and about how many inputs it has."""
    is_varied = len({episode.reward for episode in group.episodes}) > 1
    tokens = sum(len(segment.token_ids) for episode in group.episodes for segment in episode.segments)
    prompt_lengths = [episode.turns[0].start for episode in group.episodes if episode.turns]
    return is_varied, tokens - sum(prompt_lengths[1:])


def _tasks_in_all_shares(local: RankState) -> set[str]:
    return set().union(*local.policy.gather({group.task_id for group in local.batch.groups}))


def _take_whole(local: RankState, batch: Batch) -> None:
    local.batch = batch


def _take_share(local: RankState, minibatches: int) -> None:
    """On rank 0, `local.batch` is the whole batch at first. Every rank must call."""
    backbone = local.policy.backbone
    data_rank_of = ranks.gather(backbone.data_rank)
    by_rank = []
    if ranks.rank() == 0:
        shares = deal(local.batch, backbone.data_ranks, minibatches)
        by_rank = [shares[data_rank] for data_rank in data_rank_of]
    local.batch = ranks.scatter(by_rank)
