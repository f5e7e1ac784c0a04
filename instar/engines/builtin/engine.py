"""The built-in engine's requests, its stepping loop, and its weights."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from instar.engines.builtin.forward import SharedForward
from instar.engines.builtin.padded_forward import PaddedForward
from instar.engines.builtin.sampling import sample
from instar.engines.builtin.sequence import Sequence
from instar.engines.interface import EngineStats
from instar.engines.requests import check_request, finish_of
from instar.models.experts import Routing, expert_blocks
from instar.models.linear import layers_to_pack, pack_linear_layers, speed_up_linear_layers
from instar.models.loading import attention_windows, avoid_cudnn_attention, gpu_uuid, layer_kinds, shares_images
from instar.models.settings import longest_sequence
from instar.sampling.draws import ReplyState
from instar.sampling.grammar import Grammars
from instar.weights.files import checkpoint_table
from instar.weights.memory import free_bytes
from instar.weights.naming import CheckpointForm
from instar.weights.proof import ReadBack, WrongWeights, some_of
from instar.weights.receiver import Receiver
from instar.weights.shards import Pieces, check_tensors, shapes_by_name
from instar.weights.table import WeightTable
from instar_protocol.errors import InstarError, describe
from instar_protocol.messages import Generate, PushPlan, Staging, TensorSpec, Tokens

log = logging.getLogger("instar.engine")
T = TypeVar("T")

# A group's requests arrive within moments of each other. Starting them together lets them share rows.
_GATHER_SECONDS = 0.02
# A copy is staged on the GPU only if so many would fit, since the key-value cache may be yet to be allocated.
_COPIES_THAT_MUST_FIT = 3


class BuiltinEngine:
    """Implements `Engine`. Its state changes on the event loop; the model runs on one thread beside it."""

    def __init__(
        self,
        model: Any,
        processor: Any,
        *,
        host: str = "127.0.0.1",
        max_batch: int = 256,
        cache_tokens: int = 65536,
        step_tokens: int = 2048,
        keeps_kv: bool = False,
        compiles: bool = False,
    ) -> None:
        """`processor` is the model's tokenizer or image processor, and `host` the address at which pushes arrive.

        A step takes at most `max_batch` requests and about `step_tokens` new tokens. The cache keeps the keys and
        values of `cache_tokens` tokens. `compiles` is `engine.compile`.
        """
        self.version: int | None = None
        self.gpus = [gpu_uuid(model.device)]
        self.keeps_kv = keeps_kv
        self.max_length = min(cache_tokens, longest_sequence(model.config) or cache_tokens)
        self.takes_images = shares_images(model)
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.stats = EngineStats()
        self._model = model
        self._grammars = Grammars(self.tokenizer, model.get_output_embeddings().weight.shape[0])
        self._cache_tokens = cache_tokens
        self._max_batch = max_batch
        self._receiver = Receiver(host, model.device)
        self._weights = checkpoint_table(model)

        avoid_cudnn_attention(model.device)
        routing = _observable_routing(model)
        self.has_experts = routing is not None
        self._forward: SharedForward | PaddedForward
        if windows := attention_windows(model):
            by_layer = [windows[kind] for kind in layer_kinds(model)]
            self._forward = SharedForward(model, processor, by_layer, cache_tokens, step_tokens, routing, self.stats)
        else:
            self._forward = PaddedForward(model, routing, self.stats)
            if not self._forward.batches_requests:
                log.warning("%s has a cache of its own, so requests run one by one, slowly", type(model).__name__)

        self._open: dict[Sequence, asyncio.Queue[Tokens]] = {}  # oldest first; max_tokens bounds each queue
        self._compute = ThreadPoolExecutor(1, "compute")
        self._staging = ThreadPoolExecutor(1, "staging")  # asyncio's own would hold up the exit if a push hung
        self._model_lock = asyncio.Lock()  # held for each step, and for the whole of a pause
        self._stepping: asyncio.Task[None] | None = None
        self._packed_layers: list[torch.nn.Linear] = []
        # CUDA graphs belong to a thread. And OpenMP's workers sleep between operations once a second thread has some.
        self._compute.submit(self._speed_up, compiles).result()

    async def generate(self, request: Generate) -> AsyncGenerator[Tokens, None]:
        """Adds the request to the running batch, and yields a chunk for each token that it samples."""
        vocabulary = self._model.get_input_embeddings().num_embeddings
        limit_name = "engine.cache_tokens" if self.max_length == self._cache_tokens else "the model's limit"
        check_request(request, vocabulary, self.max_length, limit_name, self.has_experts)
        if request.images and not self.takes_images:
            raise InstarError(f"the built-in engine takes no images for {type(self._model).__name__}")

        sequence = Sequence(request, request.token_ids.tolist(), routed=request.experts_from or 0)
        if request.sampling.grammar:  # which may take a while to compile
            sequence.reply = await asyncio.to_thread(ReplyState.of, request, self._grammars)
        elif request.sampling.shapes:
            sequence.reply = ReplyState.of(request, self._grammars)
        chunks: asyncio.Queue[Tokens] = asyncio.Queue()
        self._open[sequence] = chunks
        self._start_stepping()
        try:
            while True:
                chunk = await chunks.get()
                if chunk.error is not None:
                    raise InstarError(chunk.error)
                yield chunk
                if chunk.finish:
                    return
        finally:
            self._open.pop(sequence, None)

    def check_weights(self, tensors: list[TensorSpec]) -> None:
        """Raises InstarError unless these tensors fit the model. If they do, pushes are read under their names."""
        offered = shapes_by_name(tensors)
        if offered != shapes_by_name(self._weights.specs()):
            # The trainer's checkpoint may store the same model in another form than ours.
            table = WeightTable(self._model, CheckpointForm(self._model, offered))
            check_tensors(tensors, table.specs())
            self._weights = table

    async def keep_loaded_weights(self) -> None:
        """Serves the model as it was given, as version 0."""
        self.version = 0

    async def prepare_for_pushes(self) -> None:
        """Does nothing. This engine writes each tensor to its place itself, so it has no loader to rehearse."""

    async def stage_weights(self, plan: PushPlan, first_rank: int, staging: Staging) -> bool:
        """Receives a push on a thread of its own while steps go on. Returns False if there is no room for it."""
        device = self._model.device
        spare_gpu_bytes = free_bytes(device) // _COPIES_THAT_MUST_FIT if device.type == "cuda" else 0
        staged = self._staging.submit(self._receiver.stage, plan, first_rank, staging, spare_gpu_bytes)
        return await asyncio.wrap_future(staged)

    async def pause(self) -> None:
        """Waits for the running step to end, and lets no other start."""
        await self._model_lock.acquire()

    async def load_weights(self, plan: PushPlan, first_rank: int) -> None:
        """Writes the push into the model, and drops what the old weights computed."""
        self.check_weights(plan.offer.tensors)
        self.version = None  # if the load fails, the model is a mix of two versions
        await self._on_compute_thread(self._receiver.load, plan, first_rank, self._write)
        await self._on_compute_thread(pack_linear_layers, self._packed_layers)
        self._forward.forget(keep_running=self.keeps_kv)
        self.version = plan.offer.version

    async def resume(self) -> None:
        """Lets steps run again."""
        self._model_lock.release()
        self._start_stepping()

    async def close(self) -> None:
        """Stops stepping, and does not wait for the threads."""
        if self._stepping:
            self._stepping.cancel()
        self._compute.shutdown(wait=False, cancel_futures=True)
        self._staging.shutdown(wait=False, cancel_futures=True)

    def _speed_up(self, compiles: bool) -> None:
        """Compiles the decode steps if that is wanted and possible, and else chooses the linear layers' kernels."""
        model = self._model
        # Experts, and a RoPE that changes with the length, make the program depend on its inputs' values.
        is_static = not expert_blocks(model) and longest_sequence(model.config) is None
        if compiles and is_static and isinstance(self._forward, SharedForward):
            log.info("compiling the decode steps, which can take minutes")
            self._forward.compile()
            return
        if compiles:
            log.warning("engine.compile is left out: it needs a dense model with prefix trees and a fixed RoPE")
        speed_up_linear_layers(model, model.device)
        self._packed_layers = layers_to_pack(model)
        pack_linear_layers(self._packed_layers)

    def _write(self, pieces: Pieces) -> None:
        """Writes a push into the model and reads it back. Raises WrongWeights unless the model then has just that."""
        read_back = ReadBack()
        unwritten = {spec.name for spec in self._weights.specs()}
        for piece, rows in pieces:
            unwritten.discard(piece.spec.name)
            self._weights.write(piece.spec.name, rows, piece.first_row)
            read_back.expect(piece.spec.name, rows, self._weights.view(piece))
        # The model might have got tensors that the table does not know, such as a head that is no longer tied.
        known = {tensor.data_ptr() for tensor in self._weights.tensors.values()}
        unwritten |= {name for name, tensor in self._model.named_parameters() if tensor.data_ptr() not in known}
        if unwritten:
            raise WrongWeights(f"the push did not write {some_of(sorted(unwritten))}")
        read_back.verify()

    def _start_stepping(self) -> None:
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_while_busy())

    async def _step_while_busy(self) -> None:
        """Runs steps until no request is open, or the engine has no version."""
        await asyncio.sleep(_GATHER_SECONDS)
        while True:
            async with self._model_lock:
                if self.version is None or not self._open:
                    return
                urgent_first = sorted(self._open, key=lambda sequence: not sequence.request.urgent)
                batch = urgent_first[: self._max_batch]
                started = time.monotonic()
                try:
                    chunks = await self._on_compute_thread(self._step, batch, self.version)
                except Exception as error:
                    log.exception("a forward pass failed")
                    self._forward.forget(keep_running=False)  # some slots were promised and never written
                    chunks = {sequence: _error_chunk(sequence, error) for sequence in batch}
                self.stats.busy_seconds += time.monotonic() - started
            self._deliver(chunks)

    @torch.inference_mode()
    def _step(self, batch: list[Sequence], version: int) -> dict[Sequence, Tokens]:
        """Runs one forward pass, and returns a chunk of one token for each sequence that could sample."""
        ready, logits = self._forward(batch)
        if not ready:  # a long prompt is still being read
            return {}
        chunks = dict(zip(ready, sample(logits, ready, version), strict=True))
        for sequence, chunk in chunks.items():
            request = sequence.request
            sequence.tokens += chunk.token_ids
            chunk.finish = finish_of(sequence.tokens, sequence.sampled, request.sampling, self.tokenizer)
            if request.experts_from is not None:
                chunk.experts = self._forward.routes(sequence, sequence.routed)
                sequence.routed = sequence.cached
        return chunks

    def _deliver(self, chunks: dict[Sequence, Tokens]) -> None:
        """Hands each chunk to its `generate` call, and closes the requests that have ended."""
        for sequence, chunk in chunks.items():
            queue = self._open.get(sequence)
            if queue is None:  # its caller left during the step
                continue
            queue.put_nowait(chunk)
            if chunk.finish or chunk.error is not None:
                del self._open[sequence]

    async def _on_compute_thread(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._compute, work, *args)


def _error_chunk(sequence: Sequence, error: Exception) -> Tokens:
    return Tokens(sequence.request.request_id, sequence.sampled, error=describe(error))


@torch.inference_mode()
def _observable_routing(model: Any) -> Routing | None:
    """Returns the model's routing, if it has experts and a trial pass shows which of them a token used."""
    routing = Routing.of(model)
    if routing is None:
        return None
    model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=False)
    used = routing.used()  # [tokens, expert layers, top-k]
    if used is None or used.shape[1:] != routing.shape:
        return None
    return routing
