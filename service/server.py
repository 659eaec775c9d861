"""Listens on both ports, and keeps the worker processes running."""

import asyncio
import ctypes
import gc
import logging
import multiprocessing
import multiprocessing.connection
import os
import resource
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path

import uvicorn
import uvloop
from starlette.types import Receive, Scope, Send
from threadpoolctl import threadpool_limits

from service.admin import create_admin_app
from service.errors import SetupError
from service.http.app import Proxy
from service.http.connection import Connection
from service.offload import SWITCH_SECONDS
from service.runtime import Runtime
from service.settings import Settings, unknown_variables
from service.telemetry import Telemetry, configure_logging

log = logging.getLogger(__name__)

BAD_SETUP = 2  # a worker's exit code: starting it again would not help
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # as in glibc's malloc.h
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve(settings: Settings) -> None:
    if settings.port == settings.admin_port != 0:
        raise SetupError("The client port and the operator port must differ.")
    configure_logging(settings.log_level)
    for variable in unknown_variables():
        log.warning("%s", variable)
    _allow_open_files(settings.limits.requests)
    with (
        _bind(settings.host, settings.port, "--port") as client,
        _bind(settings.admin_host, settings.admin_port, "--admin-port") as admin,
        tempfile.TemporaryDirectory(prefix="persist3-") as shared,
    ):
        try:
            if settings.workers == 1:
                uvloop.run(_work(settings, [client, admin], Path(shared)))
            else:
                _supervise(settings, [client, admin], Path(shared))
        finally:
            logging.shutdown()  # so that the reason for stopping is the last line


def _allow_open_files(requests: int) -> None:
    """Each request takes two sockets, and the usual soft limit is 1,024 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 2 * requests + 100
    for wanted in (hard, needed):  # macOS refuses its own hard limit, which is infinite
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            break
    if 0 <= hard < needed:
        log.warning("%d requests need %d open files, and the limit is %d.", requests, needed, hard)


def _return_large_buffers() -> None:
    """Left alone, glibc learns to keep freed blocks of up to 32 MiB, and large bodies pile up."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_MMAP_THRESHOLD, 2**20)
        mallopt(_TRIM_THRESHOLD, 2**24)


def _bind(host: str, port: int, flag: str) -> socket.socket:
    """Not listening yet: a port that answers means that the model has loaded."""
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind((host, port))
    except OSError as error:
        bound.close()
        message = f"Cannot listen on {host}:{port}: {error.strerror}. Choose another with {flag}."
        raise SetupError(message) from None
    return bound


async def _work(settings: Settings, sockets: list[socket.socket], shared: Path) -> None:
    # One request's matrices are small: more threads would only spin.
    threadpool_limits(1, user_api="blas")
    sys.setswitchinterval(SWITCH_SECONDS)
    telemetry = Telemetry(shared)
    runtime = Runtime(settings, telemetry)
    try:
        proxy, admin = Proxy(runtime), create_admin_app(runtime)
        log.info("Starting. The first start downloads the embedded model, if the bundle uses it.")
        if not runtime.models.any_embedded:  # whose large arrays are best kept for the next prompt
            _return_large_buffers()
        await runtime.start()
        addresses = [each.getsockname()[:2] for each in sockets]

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            await (admin if scope["server"][1] == addresses[1][1] else proxy)(scope, receive, send)

        server = uvicorn.Server(_configure(app, settings))
        if parent := multiprocessing.parent_process():
            # Nobody else would stop a worker whose supervisor was killed.
            asyncio.get_running_loop().add_reader(parent.sentinel, os._exit, 1)
        for number in _STOP_SIGNALS:  # uvicorn raises the signal again once it has drained
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        gc.freeze()
        log.info("The model API is at http://%s:%d/v1", *addresses[0])
        log.info("The console is at http://%s:%d. Sign in with `persist3 token`.", *addresses[1])
        await server.serve(sockets)
    finally:
        await runtime.close()
        telemetry.close()


def _configure(app: object, settings: Settings) -> uvicorn.Config:
    return uvicorn.Config(
        app,  # type: ignore[arg-type]
        interface="asgi3",
        http=partial(Connection, settings.deadlines.client),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than the idle time of common load balancers
        timeout_graceful_shutdown=round(settings.deadlines.shutdown),
    )


def _worker(settings: Settings, sockets: list[socket.socket], shared: Path) -> None:
    configure_logging(settings.log_level)
    try:
        uvloop.run(_work(settings, sockets, shared))
    except SetupError as error:
        log.error("%s", error)
        sys.exit(BAD_SETUP)


def _supervise(settings: Settings, sockets: list[socket.socket], shared: Path) -> None:
    def spawn() -> BaseProcess:
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=_worker, args=(settings, sockets, shared))
        process.start()
        return process

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    workers = [spawn() for _ in range(settings.workers)]
    try:
        with suppress(KeyboardInterrupt):
            while True:
                multiprocessing.connection.wait([worker.sentinel for worker in workers])
                time.sleep(1)  # so that a worker that always crashes does not spin
                for index, worker in enumerate(workers):
                    if worker.exitcode == BAD_SETUP:
                        raise SetupError("A worker could not start. The log above says why.")
                    if worker.exitcode is not None:
                        log.error("A worker ended with %d. Starting another.", worker.exitcode)
                        workers[index] = spawn()
    finally:
        for each in sockets:
            each.close()
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.join()
