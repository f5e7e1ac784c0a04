"""Each supported model family, with both loaders and both engines. The table in docs/models.md is what this finds."""

import asyncio
import contextlib
import functools
import io
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from safetensors.torch import load_file, save_file

import automodel_on_cpu
from automodel_on_cpu import automodel_anywhere
from cluster import Letters
from engine_contract import PROMPT, complete, gaps, request
from families import FAMILIES, family_checkpoint, family_model
from instar import InstarError, Policy, Prompt, SamplingParams
from instar.algorithms import policy_loss, token_mean
from instar.engines.builtin.engine import BuiltinEngine
from instar.engines.builtin.padded_forward import PaddedForward
from instar.engines.interface import EngineStats
from instar.models.loading import attention_windows, blank_model, choose_device, load_model, shares_images
from instar.models.settings import load_processor
from instar.policy import automodel, tree_masks
from instar.tokens.images import image_inputs
from instar.weights.files import stored_shapes
from instar_protocol.messages import Image
from instar_services.engine.service import EngineService
from ranks_program import train, train_on_ranks, weights_in
from tiny import batch_of, plain_logprobs, segment, tiny_vision_model

LOADERS = ("transformers", "automodel")
DEVICE = choose_device("auto")
DOCS = Path(__file__).parents[2] / "docs" / "models.md"

# Each start of vLLM takes most of a minute. So `make test-gpu` has time for these, and for the others' weight loaders.
VLLM_ON_GPUS = ("Qwen3", "Qwen3-VL-MoE", "Qwen3.5-MoE", "gpt-oss")
any_device = pytest.mark.any_device


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda family: family_checkpoint(family, tmp_path_factory.mktemp("model")))


@contextlib.contextmanager
def loaded(folder, loader, dtype):
    with automodel_anywhere() if loader == "automodel" else contextlib.nullcontext():
        yield Policy.load(folder, dtype=dtype, loader=loader, activation_checkpointing=True)


def picture(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(16, 16 + 8 * (seed % 2), 3), dtype=np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def prompts(with_images):
    def content(number):
        image = [{"type": "image", "image": picture(number)}] if with_images else []
        return [{"role": "user", "content": [*image, {"type": "text", "text": f"what is {number}"}]}]

    return [Prompt(content(number) if with_images else f"what is {number}") for number in range(4)]


def train_two_steps(cluster, folder, loader, with_images):
    """In bfloat16 and at a rate that changes every tensor. Each `publish` is proved and checked. Returns `final`."""
    with loaded(folder, loader, "bfloat16") as policy, cluster.connect(dir=cluster.folder / loader) as run:
        optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-2)
        run.publish(policy)
        settings = {"groups": 2, "samples": 4, "ahead": 0, "steps": 2, "max_length": 256}
        for batch in run.batches(prompts(with_images), **settings, sampling=SamplingParams(6)):
            advantages = torch.linspace(-1, 1, len(batch.episodes))
            for part in policy.pack(batch):
                policy_loss(policy.logprobs(part), part, advantages).backward()
            assert policy.step(optimizer) > 0
            run.publish(policy)
        policy.save(final := run.dir / "final")
    assert stored_shapes(str(final)).items() <= stored_shapes(folder).items()
    return str(final)


def assert_serves(cluster, engine, final, start):
    reply = asyncio.run_coroutine_threadsafe(complete(engine, request(max_tokens=48)), cluster.loop).result(120)
    now, before = (gaps(load_model(name, torch.float32, DEVICE), PROMPT, reply).mean() for name in (final, start))
    assert now < min(0.1, before / 4)


@any_device
@pytest.mark.parametrize("family", FAMILIES)
def test_the_builtin_engine_ends_with_the_bits_of_final(cluster, checkpoint, family):
    folder = checkpoint(family)
    model, processor = load_model(folder, torch.bfloat16, DEVICE), load_processor(folder)
    cluster.start(Letters, engines=0, processor=processor)
    engine = cluster.add_engine(model=model, kind=BuiltinEngine, processor=processor)
    for loader in LOADERS:
        final = train_two_steps(cluster, folder, loader, with_images=shares_images(model))
        fresh = load_model(final, torch.bfloat16, DEVICE)
        torch.testing.assert_close(model.state_dict(), fresh.state_dict(), atol=0, rtol=0)
        assert_serves(cluster, engine, final, folder)


@pytest.mark.parametrize("family", [pytest.param(f, marks=[any_device] if f in VLLM_ON_GPUS else []) for f in FAMILIES])
def test_vllm_ends_with_the_bits_of_final(cluster, checkpoint, family, monkeypatch):
    from vllm_models import fingerprints, inspectable_engine, vllm_model

    folder = checkpoint(family)
    cluster.start(Letters, engines=0, processor=load_processor(folder))
    with inspectable_engine(folder, monkeypatch) as engine:
        cluster.add("engine-0", EngineService, lambda: engine)
        held = {}
        for loader in LOADERS:
            final = train_two_steps(cluster, folder, loader, with_images=bool(FAMILIES[family].vision))
            held[final] = asyncio.run_coroutine_threadsafe(engine.fingerprints(), cluster.loop).result(120)
            assert_serves(cluster, engine, final, folder)
    for final, bits in held.items():
        with vllm_model(as_pushed(final)) as (fresh, _):
            assert bits == fingerprints(fresh)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_vllms_loader_passes_its_rehearsal_with_a_gpus_layouts(checkpoint, family):
    from vllm_models import rehearse, vllm_model

    with vllm_model(checkpoint(family)) as (model, config):
        assert not rehearse(model, config, checkpoint(family))._computed


def as_pushed(final):
    """Matrices travel in bfloat16, also the few that vLLM holds in float32."""
    path = Path(final, "model.safetensors")
    save_file({name: t.bfloat16() if t.ndim > 1 else t for name, t in load_file(path).items()}, path, {"format": "pt"})
    return final


def branching_batch(processor):
    """Sequences that share their starts. With a vision model some share an image, and one has a second."""
    rows = [([3, 4, 5, *range(10, 30)], []), ([3, 4, 5, 6, 7], []), ([8, *range(40, 52)], [])]
    if hasattr(processor, "image_token"):
        first, second = (image_ids(processor, picture(seed)) for seed in (0, 1))
        one = Image(picture(0), 2, 2 + len(first))
        two = Image(picture(1), one.end + 2, one.end + 2 + len(second))
        other = Image(picture(1), 2, 2 + len(second))
        rows += [
            ([3, 4, *first, 5, 6, 7, 8], [one]),
            ([3, 4, *first, 5, 9, *second, 10, 11, 12], [one, two]),
            ([3, 4, *second, 5, 6, 7], [other]),
        ]
    return batch_of(
        *(
            segment(ids, np.arange(len(ids)) > max([0, *(image.end for image in images)]), images=images)
            for ids, images in rows
        )
    )


def image_ids(processor, data):
    images = [[PIL.Image.open(io.BytesIO(data))]]
    return list(processor(text=[processor.image_token], images=images, add_special_tokens=False)["input_ids"][0])


def plain_step(folder, batch):
    """One step of SGD at a rate of 1, in Transformers alone and a sequence at a time."""
    model, processor = load_model(folder, torch.float32, DEVICE), load_processor(folder)
    model.set_attn_implementation("eager")
    tokens = sum(each.loss_mask.sum() for _, each in batch.segments())
    for _, each in batch.segments():
        input_ids = torch.tensor(each.token_ids[None, :-1], device=DEVICE).long()
        inputs = image_inputs(processor, each.images, input_ids) if each.images else {}
        (plain_logprobs(model, each.token_ids, **inputs)[each.loss_mask].sum() / tokens).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    return model.state_dict()


@any_device
@pytest.mark.parametrize("family", FAMILIES)
def test_packed_gradients_are_plain_ones_and_the_docs_say_how_they_are_packed(checkpoint, family, tmp_path):
    folder = checkpoint(family)
    batch = branching_batch(load_processor(folder))
    expected = plain_step(folder, batch)
    packing = []
    for loader in LOADERS:
        with loaded(folder, loader, "float32") as policy:
            parts = list(policy.pack(batch))
            for part in parts:
                token_mean(policy.logprobs(part), part).backward()
            policy.step(torch.optim.SGD(policy.parameters(), lr=1))
            policy.save(tmp_path / loader)
        found = load_model(str(tmp_path / loader), torch.float32, DEVICE)
        torch.testing.assert_close(found.state_dict(), expected, atol=1e-3 if DEVICE.type == "cuda" else 1e-4, rtol=0)
        text_trees, *image_trees = [part.layout.subtree_ends is not None for part in parts]
        packing.append("Trees" if text_trees and all(image_trees) else "Trees, for text" if text_trees else "Rows")

    assert attention_windows(found) or PaddedForward(found, None, EngineStats()).batches_requests
    builtin = "Trees" if attention_windows(found) else "Rows"
    builtin += ", no images" if FAMILIES[family].vision and not shares_images(found) else ""
    assert f"| {family} | {' | '.join(packing)} | {builtin} |" in DOCS.read_text()


@any_device
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("family", ["Qwen2.5-VL", "Qwen3-VL", "Qwen3-VL-MoE", "Idefics3"])
async def test_images_in_a_shared_cache_and_under_a_sparse_mask_score_as_they_do_alone(family, monkeypatch):
    build = tiny_vision_model if family == "Idefics3" else functools.partial(family_model, family)
    (model, processor), (plain, _), (served, _) = build(), build(), build()
    segments = [each for _, each in branching_batch(processor).segments()]

    def pixels(each, token_ids):
        return image_inputs(processor, each.images, torch.tensor([token_ids[:-1]])) if each.images else {}

    engine = BuiltinEngine(served.to(DEVICE), processor, step_tokens=11)
    await engine.keep_loaded_weights()
    stop = [processor.image_token_id]
    asked = [request(each.token_ids, images=each.images, stop_token_ids=stop) for each in segments]
    for each, reply in zip(segments, await asyncio.gather(*(complete(engine, r) for r in asked)), strict=True):
        prompt = each.token_ids.tolist()
        assert gaps(plain, prompt, reply, **pixels(each, prompt + reply.token_ids)).max() < 2e-3

    policy = Policy.wrap(model.to(DEVICE), processor, dtype="float32")
    policy._sparse = True
    monkeypatch.setitem(tree_masks.MIN_SPARSE_NODES, "cpu", 0)
    monkeypatch.delattr(tree_masks, "dense_mask")
    alone = [plain_logprobs(plain, s.token_ids, **pixels(s, s.token_ids.tolist()))[s.loss_mask] for s in segments]
    torch.testing.assert_close(policy.score(batch_of(*segments)).logprobs.cpu(), torch.cat(alone), atol=5e-3, rtol=0)


@pytest.fixture(scope="module")
def on_two_ranks(checkpoint, tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("two"), {}
    for family in FAMILIES:
        case = {"model": checkpoint(family), "batch": branching_batch(load_processor(checkpoint(family)))}
        cases |= {f"{family} {loader}": case | {"loader": loader} for loader in LOADERS}
        if "experts" in str(FAMILIES[family].text):
            cases[f"{family} experts"] = case | {"loader": "automodel", "expert_parallel": 2}
    train_on_ranks(2, folder, cases, automodel_on_cpu.__file__, "cpu")
    return cases, folder


@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_read_the_published_form_and_train_as_one(on_two_ranks, family, tmp_path):
    cases, folder = on_two_ranks
    train(tmp_path, **cases[f"{family} transformers"])
    for name in (name for name in cases if name.rpartition(" ")[0] == family):
        torch.testing.assert_close(
            weights_in(folder / name),
            weights_in(tmp_path),
            atol=2e-4,
            rtol=1e-4,
            msg=lambda text, name=name: f"{name}: {text}",
        )


@pytest.mark.parametrize("family", ["Llama", "Qwen2.5", "Qwen3", "Qwen3-VL"])
def test_a_checkpoint_of_automodels_own_dense_class_restores(checkpoint, family, tmp_path, monkeypatch):
    """Format 1 has such checkpoints."""
    case = {"model": checkpoint(family), "batch": batch_of(segment([3, 4, 5], [0, 1, 1])), "loader": "automodel"}
    with automodel_anywhere():
        with monkeypatch.context() as patch:
            patch.setattr(automodel, "_FROM_TRANSFORMERS", set())
            train(tmp_path / "old", **case)
        policy = Policy.load(checkpoint(family), dtype="float32", loader="automodel")
        policy.load_checkpoint(tmp_path / "old" / "checkpoint", torch.optim.SGD(policy.parameters()))
        policy.save(tmp_path / "new" / "final")
    torch.testing.assert_close(weights_in(tmp_path / "new"), weights_in(tmp_path / "old"), atol=0, rtol=0)


def test_parallel_sizes_that_automodel_lacks_are_refused_from_the_config(checkpoint):
    for family, sizes in [("Qwen3", (2, 1, 2)), ("Qwen3-MoE", (1, 2, 1)), ("Qwen3-MoE", (1, 1, 2))]:
        automodel.check_parallel_sizes(blank_model(checkpoint(family)), *sizes)
    with pytest.raises(InstarError, match=r"set train\.tensor_parallel=1"):
        automodel.check_parallel_sizes(blank_model(checkpoint("Qwen3-VL-MoE")), 2, 1, 1)
