"""A resume checks what it depends on before it writes, and goes past a damaged checkpoint."""

import pytest
import torch
from transformers import Adafactor

from cluster import Letters
from instar import InstarError, Policy
from instar.records import run_files
from loops import PROMPTS, SHORT, learn, metrics_of
from tiny import tiny_model, tiny_tokenizer

RECORDS = ("metrics.jsonl", "trajectories.msgpack", "tokenizer.json")


def train(cluster, steps, prompts=PROMPTS, tokenizer=None, every=1, make_optimizer=torch.optim.AdamW):
    """Runs a loop up to `steps`. Returns the weights as they were restored, and after each step."""
    policy = Policy.wrap(tiny_model(), tokenizer or tiny_tokenizer())
    optimizer = make_optimizer(policy.parameters())
    with cluster.connect() as run:
        restored = run.resume(policy, optimizer, checkpoint_every=every)
        weights = {restored: flat(policy)}
        run.publish(policy)
        for batch in run.batches(prompts, **SHORT, steps=steps, ahead=0):
            learn(policy, batch, optimizer)
            run.publish(policy)
            weights[batch.step] = flat(policy)
    return weights


def flat(policy):
    return torch.cat([parameter.detach().flatten() for parameter in policy.parameters()])


def records(cluster):
    return [(cluster.folder / name).read_bytes() for name in RECORDS]


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-20])


def zero_the_middle(path):
    data = path.read_bytes()
    middle = len(data) // 2
    path.write_bytes(data[:middle] + bytes(4096) + data[middle + 4096 :])


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("__0_0.distcp", cut_short),
        ("__0_0.distcp", zero_the_middle),
        ("__0_0.distcp", lambda path: path.unlink()),
        (".metadata", cut_short),
        ("instar.json", cut_short),
        ("run.msgpack", cut_short),
        ("states.pt", cut_short),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_run_goes_on_from_the_one_before(cluster, caplog, name, harm):
    cluster.start(Letters)
    first = train(cluster, steps=2)
    harm(cluster.folder / "checkpoints" / "step-2" / name)
    second = train(cluster, steps=3)
    assert f"step-2 is damaged: {name}" in caplog.text
    assert list(second) == [1, 2, 3] and second[1].equal(first[1])
    assert [line["step"] for line in metrics_of(cluster)] == [1, 2, 3]
    assert (cluster.folder / "checkpoints" / "step-2.damaged").is_dir()


def test_with_no_whole_checkpoint_the_run_is_refused_and_not_started_over(cluster):
    cluster.start(Letters)
    train(cluster, steps=2)
    before = records(cluster)
    for checkpoint in run_files.checkpoints(cluster.folder):
        cut_short(checkpoint / "__0_0.distcp")
    with pytest.raises(InstarError, match=r"step-1 is damaged.*No earlier checkpoint"):
        train(cluster, steps=3)
    assert records(cluster) == before and len(run_files.checkpoints(cluster.folder)) == 2


def test_a_refused_resume_keeps_the_steps_after_the_checkpoint(cluster):
    cluster.start(Letters)
    train(cluster, steps=3, every=2)
    (cluster.folder / "checkpoints" / "step-3").rename(cluster.folder / "as if killed")
    before = records(cluster)
    with pytest.raises(InstarError, match="other prompts"):
        train(cluster, steps=4, prompts=PROMPTS[:5])
    assert records(cluster) == before

    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["other"])
    with pytest.raises(InstarError, match="another vocabulary"):
        train(cluster, steps=4, tokenizer=tokenizer)
    assert records(cluster) == before


def test_a_second_resume_over_cut_records_keeps_no_step_after_the_checkpoint(cluster):
    cluster.start(Letters)
    train(cluster, steps=2, every=1)
    for name in ("metrics.jsonl", "trajectories.msgpack"):
        (cluster.folder / name).write_bytes(b"")
    train(cluster, steps=3, every=0)
    cut_short(cluster.folder / "checkpoints" / "step-2" / "states.pt")
    train(cluster, steps=3, every=0)
    assert [line["step"] for line in metrics_of(cluster)] == [2, 3]


def test_an_optimizer_that_counts_its_steps_in_an_int_resumes(cluster):
    cluster.start(Letters)
    train(cluster, steps=2, make_optimizer=Adafactor)
    policy = Policy.wrap(tiny_model(), tiny_tokenizer())
    optimizer = Adafactor(policy.parameters())
    with cluster.connect() as run:
        assert run.resume(policy, optimizer) == 2
    assert {state["step"] for state in optimizer.state.values()} == {2}
