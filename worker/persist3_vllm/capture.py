"""In the worker: follows the scheduler, and makes each marked request's reports from the taps.

A step is planned before the forward pass and read after it. It is settled once its sampled tokens
are on the host, which can be on another thread and while the next step runs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from persist3_vllm.heads import Heads, in_bytes
from persist3_vllm.marks import STATES, Mark, mark_of
from persist3_vllm.reports import NAN_BYTE, Report
from persist3_vllm.table import Table
from persist3_vllm.taps import Taps


@dataclass
class _Request:
    """From its admission until it ends or is preempted."""

    mark: Mark
    blocks: list[int]
    computed: int  # tokens before the step, as the scheduler counts
    states: bytearray  # which outlive a preemption, since their position may then be cached
    broken: bool = False  # a step of it may be missing
    # Only `settle` touches the rest.
    known: int = 0  # positions that have their values
    unsent: list[bytes] = field(default_factory=list)
    reported: int = 0  # where the last report ended; 0 until the prompt has been read


class _Span(NamedTuple):
    """One request's rows in a step."""

    name: str
    request: _Request
    row: int
    position: int
    tokens: int  # without drafts
    last: int | None  # its place among the selected rows, if the marked position is in this step


@dataclass
class Step:
    copies: list[tuple[int, int]]
    after_fault: bool
    spans: list[_Span] = field(default_factory=list)
    rows: int = 0
    values: dict[str, torch.Tensor] = field(default_factory=dict)  # by heads, for all rows
    layers: list[int] = field(default_factory=list)
    states: torch.Tensor | None = None  # [selected rows, layers, width]
    on_host: Any = None  # a GPU's event


class Capture:
    def __init__(self, taps: Taps, heads: Heads, table: Table | None) -> None:
        self._taps, self._heads, self._table = taps, heads, table
        self._requests: dict[str, _Request] = {}
        self._copies: list[tuple[int, int]] = []
        self._faulted = False

    def follow(self, scheduled: Any) -> None:
        """Call it for every output of the scheduler, also one without tokens."""
        group = self._table.group if self._table else None
        for name in scheduled.finished_req_ids:
            self._requests.pop(name, None)
        for new in scheduled.scheduled_new_reqs:  # the V2 runner gets resumed requests here too
            if mark := mark_of(new.sampling_params):
                request = self._admit(new.req_id, mark, new.num_computed_tokens)
                request.blocks += () if group is None else new.block_ids[group]
        if self._table and scheduled.kv_cache_block_copies:
            self._copies += scheduled.kv_cache_block_copies
        old = scheduled.scheduled_cached_reqs
        resumed = getattr(old, "resumed_req_ids", ())
        each = zip(old.req_ids, old.new_block_ids, old.num_computed_tokens, strict=True)
        for name, blocks, computed in each if self._requests else ():
            if running := self._requests.get(name):
                running = self._admit(name, running.mark, computed) if name in resumed else running
                running.computed = computed
                if blocks and group is not None:
                    running.blocks += blocks[group]

    def plan(self, scheduled: Any, order: Sequence[str]) -> Step:
        """Rows follow the runner's `order`, and not the scheduler's."""
        step, self._copies = Step(self._copies, self._faulted), []
        if step.after_fault:
            self._faulted = False
            self._taps.clear(0)
        if not self._requests:
            return step
        drafts = scheduled.scheduled_spec_decode_tokens
        selected: list[int] = []
        layers: set[int] = set()
        for name in order:
            count = scheduled.num_scheduled_tokens[name]
            if request := self._requests.get(name):
                mark, last = request.mark, None
                offset = mark.position - request.computed
                if mark.layers and 0 <= offset < count:
                    last = len(selected)
                    selected.append(step.rows + offset)
                    layers.update(mark.layers)
                tokens = count - len(drafts.get(name, ()))
                step.spans.append(_Span(name, request, step.rows, request.computed, tokens, last))
            step.rows += count
        step.layers = sorted(layers)
        self._taps.select(any(span.request.mark.heads for span in step.spans), selected, layers)
        return step

    def read(self, step: Step, output: torch.Tensor) -> None:
        """After the forward pass. It only queues work, so it does not stall a GPU."""
        if not step.spans:
            return
        tokens = self._taps.tokens(step.rows)
        for name in {span.request.mark.heads for span in step.spans} - {""}:
            values = in_bytes(tokens) if name == STATES else self._heads.scores(name, tokens)
            step.values[name] = values.to("cpu", non_blocking=True)
        if step.layers:
            states = torch.stack([self._taps.last(layer, output) for layer in step.layers], 1)
            step.states = states.to(tokens.dtype).to("cpu", non_blocking=True)
        self._taps.clear(step.rows)
        if tokens.is_cuda:
            step.on_host = torch.cuda.Event()
            step.on_host.record()

    def settle(self, step: Step, sampled: dict[str, int]) -> dict[str, Report]:
        """`sampled` says how many tokens each request gained. Steps must come in their order."""
        if step.on_host:
            step.on_host.synchronize()
        values = {name: own.numpy() for name, own in step.values.items()}
        if self._table:
            self._table.copy(step.copies)
            if step.after_fault or self._faulted:
                self._table.forget()
        placed = [self._place(span, values, sampled.get(span.name, 0)) for span in step.spans]
        reports = {}
        # Only after all writes: a request can hit blocks that another computes in this same step.
        for span, (position, rows) in zip(step.spans, placed, strict=True):
            request, mark = span.request, span.request.mark
            if span.last is not None and step.states is not None:
                own = step.states[span.last, [step.layers.index(n) for n in mark.layers]]
                request.states[:] = own.view(torch.uint8).numpy().tobytes()
            wanted = (mark.reply or not request.reported) and not request.broken
            if rows is not None:
                if wanted:
                    self._collect(request, position, rows)
                request.known = position + len(rows)
            if wanted and sampled.get(span.name):
                reports[span.name] = _report(request)
        return reports

    def forget(self) -> None:
        """After a fault, on either thread. The running requests get no more reports, and fail."""
        self._faulted = True
        for request in [*self._requests.values()]:
            request.broken = True

    def _admit(self, name: str, mark: Mark, computed: int) -> _Request:
        """One that is resumed reports everything again: its last report may have been dropped."""
        earlier = self._requests.get(name)
        self._requests[name] = _Request(
            mark, [], computed, earlier.states if earlier else bytearray()
        )
        return self._requests[name]

    def _place(self, span: _Span, values: dict[str, Any], gained: int) -> tuple[int, Any]:
        """The position and the values of the tokens that stand, which go into the table."""
        request, heads = span.request, span.request.mark.heads
        if not heads:
            return 0, None
        # The scheduler may count drafts of the step before, which have since been rejected.
        position = request.known if request.reported and not request.broken else span.position
        rows = values[heads][span.row : span.row + span.tokens + max(gained - 1, 0)]
        if self._table and heads != STATES:
            self._table.write(request.blocks, position, rows * math.nan if request.broken else rows)
        return position, rows

    def _collect(self, request: _Request, position: int, rows: Any) -> None:
        start = max(request.known, request.mark.first)
        if start < position and self._table:
            cached = self._table.read(request.blocks, start, position, rows.shape[1])
            request.unsent.append(cached.tobytes())
        elif start < position:
            request.unsent.append(NAN_BYTE * (position - start) * rows[0].nbytes)
        request.unsent.append(rows[max(start - position, 0) :].tobytes())


def _report(request: _Request) -> Report:
    first = request.reported or request.mark.first
    states = b"" if request.reported else bytes(request.states)
    report = Report(first, states, b"".join(request.unsent))
    request.unsent, request.reported = [], max(request.known, 1)
    return report
