"""In the API process: ties an HTTP request to the prompts that it hands to the engine.

This happens below the API dialects, so the body is never parsed here, and what is read is
exactly what the engine runs.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from persist3_vllm.marks import marked


class Exchange:
    """The prompts of one HTTP request, in order, and their states as they arrive."""

    def __init__(self, layers: list[int]) -> None:
        self.layers = layers
        self.prompt_tokens: dict[str, int] = {}
        self._states: dict[str, torch.Tensor] = {}
        self.settled: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def takes_prompts(self) -> bool:
        """A list's prompts all start at once. Later ones continue them, as in a beam search."""
        return not self._states and not self.settled.done()

    @property
    def complete(self) -> bool:
        return bool(self._states) and len(self._states) == len(self.prompt_tokens)

    def receive(self, request_id: str, states: torch.Tensor | None) -> None:
        if self.settled.done():
            return
        if states is not None:
            self._states[request_id] = states
        if states is None or self.complete:
            self.settled.set_result(None)

    def states(self) -> torch.Tensor:
        return torch.stack([self._states[request_id] for request_id in self.prompt_tokens])


class Exchanges:
    """Stands on both sides of vLLM's output processor, which sees each prompt and each output."""

    def __init__(self, processor: Any) -> None:
        self._current: ContextVar[Exchange | None] = ContextVar("exchange", default=None)
        self._waiting: dict[str, Exchange] = {}
        self._add_request, processor.add_request = processor.add_request, self._mark
        self._process_outputs, processor.process_outputs = processor.process_outputs, self._take

    @contextmanager
    def open(self, layers: list[int]) -> Iterator[Exchange]:
        """Prompts started in this block, or by the tasks that it starts, join the exchange."""
        exchange = Exchange(layers)
        token = self._current.set(exchange)
        try:
            yield exchange
        finally:
            self._current.reset(token)
            exchange.settled.cancel()
            for request_id in exchange.prompt_tokens:
                self._waiting.pop(request_id, None)

    def _mark(
        self,
        request: Any,
        prompt: Any,
        parent_req: Any = None,
        request_index: int = 0,
        queue: Any = None,
    ) -> None:
        exchange = self._current.get()
        # With n > 1 the choices share one prompt: the first stands for all.
        if exchange and exchange.takes_prompts and request_index == 0 and request.sampling_params:
            request.sampling_params = marked(request.sampling_params, exchange.layers)
            tokens = request.prompt_token_ids
            exchange.prompt_tokens[request.request_id] = 0 if tokens is None else len(tokens)
            self._waiting[request.request_id] = exchange
        self._add_request(request, prompt, parent_req, request_index, queue)

    def _take(self, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        for output in outputs:
            # Taken off even when nobody waits any more: vLLM would read it as a pooling result.
            states, output.pooling_output = output.pooling_output, None
            if exchange := self._waiting.pop(output.request_id, None):
                exchange.receive(output.request_id, states)
        return self._process_outputs(outputs, *args, **kwargs)
