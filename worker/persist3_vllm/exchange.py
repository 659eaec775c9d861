"""In the API process: ties an HTTP request to the prompts that it hands to the engine.

This happens below the API dialects, so the body is never parsed here, and what is read is
exactly what the engine runs.
"""

import asyncio
import hmac
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from persist3_vllm import wire
from persist3_vllm.marks import STATES, Mark, marked
from persist3_vllm.reports import NAN_BYTE, Report
from persist3_vllm.vocabulary import prompt_texts


@dataclass
class _Sequence:
    """One of the engine's requests."""

    exchange: "Exchange"
    choice: int
    prompt: int  # which of the exchange's it answers
    carries: wire.Prompt | None  # with n > 1 the choices share a prompt, and the first carries it
    scored: int  # the position up to which values have come
    length: int  # of the prompt and the reply so far


@dataclass
class Exchange:
    """The prompts of one HTTP request, in order, and what has come of them."""

    wanted: wire.Wanted
    on_tokens: Callable[[bytes], None] = lambda frame: None
    prompts: list[wire.Prompt] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # of its sequences
    # True once every prompt has all that was wanted, and False as soon as one cannot get it.
    settled: asyncio.Future[bool] = field(
        default_factory=lambda: asyncio.get_running_loop().create_future()
    )
    unscored: bool = False  # a prompt had a token without a score
    _received: int = 0

    @property
    def takes_prompts(self) -> bool:
        """A list's prompts all start at once. Later ones continue them, as in a beam search."""
        return not self._received and not self.settled.done()

    def receive(self, prompt: wire.Prompt, states: bytes, rows: bytes) -> None:
        size = len(prompt.texts) * self.wanted.row_bytes
        prompt.states, prompt.rows = states, rows[:size]
        if self.wanted.heads != STATES:
            self.unscored |= not np.isfinite(np.frombuffer(prompt.rows, np.float32)).all()
        whole = bool(states) and len(rows) >= size and not self.unscored
        self._received += 1
        if not self.settled.done() and (not whole or self._received == len(self.prompts)):
            self.settled.set_result(whole)


class Exchanges:
    """Stands on both sides of vLLM's output processor, which sees each prompt and each output."""

    def __init__(
        self, processor: Any, vocabulary: Sequence[bytes], secret: bytes, has_table: bool
    ) -> None:
        self._processor, self._vocabulary = processor, vocabulary
        self._secret, self._has_table = secret, has_table
        self._epoch = 0  # in every salt, to leave behind blocks that have lost their scores
        self._current: ContextVar[Exchange | None] = ContextVar("exchange", default=None)
        self._sequences: dict[str, _Sequence] = {}
        self._add_request, processor.add_request = processor.add_request, self._add
        self._process_outputs, processor.process_outputs = processor.process_outputs, self._take

    @contextmanager
    def open(self, exchange: Exchange) -> Iterator[Exchange]:
        """Prompts started in this block, or by the tasks that it starts, join the exchange."""
        token = self._current.set(exchange)
        try:
            yield exchange
        finally:
            self._current.reset(token)
            exchange.settled.cancel()
            self._epoch += exchange.unscored
            for name in exchange.names:
                self._sequences.pop(name, None)

    def _add(
        self,
        request: Any,
        prompt: Any,
        parent_req: Any = None,
        request_index: int = 0,
        queue: Any = None,
    ) -> None:
        if (exchange := self._current.get()) and request.sampling_params:
            if request.prompt_token_ids:
                self._mark(exchange, request, exchange.takes_prompts and request_index == 0)
            elif not exchange.settled.done():  # embeddings in place of tokens
                exchange.settled.set_result(False)
        self._add_request(request, prompt, parent_req, request_index, queue)

    def _mark(self, exchange: Exchange, request: Any, carries: bool) -> None:
        wanted, length = exchange.wanted, len(request.prompt_token_ids)
        mark, prompt = Mark([], 0, wanted.heads, length, wanted.reply), None
        if carries:
            texts = prompt_texts(request, self._vocabulary) if wanted.heads else []
            exchange.prompts.append(prompt := wire.Prompt(length, texts))
            mark = mark._replace(layers=wanted.layers, position=(len(texts) or length) - 1, first=0)
        request.sampling_params = params = marked(request.sampling_params, mark)
        if wanted.heads == STATES or (wanted.heads and not self._has_table):
            # A KV connector pays no heed to `skip_reading_prefix_cache`, but finds no new salt.
            params.skip_reading_prefix_cache, request.cache_salt = True, os.urandom(16).hex()
        elif wanted.heads:
            # Keyed, so that no request without the secret can fill these blocks unscored.
            own = f"{wanted.heads} {self._epoch} {request.cache_salt or ''}".encode(
                errors="replace"
            )
            request.cache_salt = hmac.digest(self._secret, own, "sha256").hex()
        if wanted.recompute:
            params.skip_reading_prefix_cache = True
        if carries or wanted.reply:
            choice, answers = len(exchange.names), max(len(exchange.prompts) - 1, 0)
            sequence = _Sequence(exchange, choice, answers, prompt, length, length)
            self._sequences[request.request_id] = sequence
            exchange.names.append(request.request_id)

    def _take(self, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        arrived = []
        for output in outputs:
            # Taken off even when nobody waits any more: vLLM would read it as a pooling result.
            packed, output.pooling_output = output.pooling_output, None
            if output.request_id in self._sequences:
                report = Report(0, b"", b"") if packed is None else Report.unpack(packed)
                arrived.append((output.request_id, output.new_token_ids, report))
        # First, since a stop string ends a sequence only here. No byte leaves before we return.
        processed = self._process_outputs(outputs, *args, **kwargs)
        for name, tokens, report in arrived:
            if sequence := self._sequences.get(name):
                ended = name not in self._processor.request_states
                if sequence.carries and tokens:  # without any, vLLM has an error to tell
                    sequence.exchange.receive(sequence.carries, report.states, report.rows)
                    sequence.carries = None
                if sequence.exchange.wanted.reply:
                    self._announce(sequence, tokens, report, ended)
                if ended or not sequence.exchange.wanted.reply:
                    del self._sequences[name]
        return processed

    def _announce(
        self, sequence: _Sequence, tokens: list[int], report: Report, ended: bool
    ) -> None:
        """Every token but the newest has been fed back, and is owed its scores."""
        size = sequence.exchange.wanted.row_bytes
        sequence.length += len(tokens)
        owed = max(sequence.length - 1 - sequence.scored, 0)
        skipped = sequence.scored - report.first
        rows = report.rows[skipped * size : (skipped + owed) * size] if skipped >= 0 else b""
        sequence.scored += owed
        texts = [self._vocabulary[token] for token in tokens]
        scores = rows.ljust(owed * size, NAN_BYTE)
        frame = wire.tokens_frame(sequence.choice, sequence.prompt, texts, scores, ended)
        sequence.exchange.on_tokens(frame)
