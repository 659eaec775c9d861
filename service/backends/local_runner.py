"""Runs the embedded model off the event loop, in steps short enough for requests to take turns."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from guards.conversation import Conversation
from service.errors import SetupError, UnavailableError

if TYPE_CHECKING:
    from service.backends.local_model import LocalModel

PREFILL_STEP = 256  # tokens
T = TypeVar("T")


class Runner:
    def __init__(self, name: str) -> None:
        self.name = name
        self._thread = ThreadPoolExecutor(1, "model")
        self._model: LocalModel | None = None

    async def model(self) -> "LocalModel":
        return self._model or await self.run(self._load)

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
        except (RuntimeError, MemoryError) as error:
            message = f"The embedded model failed ({type(error).__name__})."
            raise UnavailableError("states", message) from error

    async def encode(self, conversations: Sequence[Conversation]) -> list[list[int]]:
        model = await self.model()
        return await self.run(lambda: [model.encode(each) for each in conversations])

    async def prefill(self, prompt: list[int]) -> Any:
        model, output = await self.model(), None
        for start in range(0, len(prompt), PREFILL_STEP):
            output = await self.run(model.extend, prompt[start : start + PREFILL_STEP], output)
        return output

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _load(self) -> "LocalModel":
        if self._model is None:
            try:
                from service.backends.local_model import LocalModel
            except ImportError as error:
                raise SetupError(
                    f"The local back end needs {error.name}. Install persist3 with its extra "
                    "`local`, or serve a bundle that was calibrated through vLLM."
                ) from error
            self._model = LocalModel(self.name)
        return self._model
