"""Runs `persist3 enrol` for the console's button. Its output goes where every worker can see it."""

import asyncio
import os
import sys
import time
from contextlib import suppress
from typing import Literal

import orjson
from pydantic import SecretStr

from service.errors import UnavailableError
from service.review.audit import Audit
from service.review.bundles import Bundles
from service.review.collection import Collection, Stored
from service.review.errors import conflict
from service.review.examples import REFUSED
from service.settings import Settings
from service.store import Store

COMMAND = (sys.executable, "-P", "-m", "persist3", "enrol", "--activate")
SILENT_SECONDS = 15  # after which the worker that started a run is taken to be gone
_OUTPUT_BYTES = 2**15
RunState = Literal["running", "activated", "refused", "failed", "interrupted"]
_ENDINGS: dict[int, RunState] = {0: "activated", REFUSED: "refused"}


class Run(Stored):
    """`at` is when its worker last reported."""

    model: str
    started: float
    output: str = ""
    exit_code: int | None = None
    bundle: str = ""  # that it activated

    @property
    def state(self) -> RunState:
        if self.exit_code is not None:
            return _ENDINGS.get(self.exit_code, "failed")
        return "running" if time.time() - self.at < SILENT_SECONDS else "interrupted"


class Enrolment:
    """Starts an enrolment, one at a time across all workers, and reports on the latest."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._audit = Audit(store)
        self._bundles = Bundles(store)
        self._runs = Collection(store, "enrolment", Run)
        self._task: asyncio.Task[None] | None = None

    async def latest(self) -> Run | None:
        return await self._runs.get("latest")

    async def start(self, model: str, actor: str) -> Run:
        run = Run(id="latest", at=time.time(), started=time.time(), model=model)
        if not await self._runs.update(
            run.id, lambda last: None if last and last.state == "running" else run
        ):
            raise conflict("An enrolment is already running.")
        await self._audit.write(actor, "enrol", model)
        self._task = asyncio.create_task(self._follow(run))
        return run

    async def _follow(self, run: Run) -> None:
        process = await asyncio.create_subprocess_exec(
            *COMMAND,
            f"--model={run.model}",
            env=environment(self._settings),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        assert process.stdout
        output = b""
        try:
            while run.exit_code is None:
                with suppress(TimeoutError):
                    piece = await asyncio.wait_for(process.stdout.read(_OUTPUT_BYTES), 2)
                    output = (output + piece)[-_OUTPUT_BYTES:]
                    run.exit_code = None if piece else await process.wait()
                run.at, run.output = time.time(), output.decode(errors="replace")
                with suppress(UnavailableError):
                    if run.exit_code == 0:
                        run.bundle = "".join((await self._bundles.history(run.model))[-1:])
                    await self._runs.put(run)
        finally:
            if process.returncode is None:  # the server is stopping
                process.terminate()


def environment(settings: Settings) -> dict[str, str]:
    """Gives a subprocess our settings, whether they came from flags, variables or a file."""
    variables = {k: v for k, v in os.environ.items() if not k.upper().startswith("PERSIST3_")}
    values = settings.model_dump(exclude_unset=True)
    values["bundle"] = os.pathsep.join(map(str, settings.bundle))
    for name, value in values.items():
        if isinstance(value, dict | list):
            value = orjson.dumps(value, default=_reveal).decode()
        if value is not None:
            variables[f"PERSIST3_{name.upper()}"] = _reveal(value)
    return variables | {"PYTHONUNBUFFERED": "1", "NO_COLOR": "1"}


def _reveal(value: object) -> str:
    return value.get_secret_value() if isinstance(value, SecretStr) else str(value)
