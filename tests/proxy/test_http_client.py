"""The upstream's HTTP client, against servers that write exactly the given bytes."""

import asyncio
import random
import re
import ssl
import subprocess
from contextlib import asynccontextmanager, suppress

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from service import http_client
from service.errors import BadRequestError, UnavailableError
from service.http_client import BUFFERED_BYTES, Pool
from tests.support.programs import need

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
HELLO = OK + b"Content-Length: 5\r\n\r\nhello"
HANG_UP = None


@asynccontextmanager
async def scripted(*pieces, silence=30):
    """Answers each request with these pieces. Yields a pool, and the server's connections."""
    writers = []

    async def answer(reader, writer):
        writers.append(writer)
        with suppress(OSError, asyncio.IncompleteReadError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                await reader.readexactly(int(re.search(rb"length: (\d+)|$", head)[1] or 0))
                for piece in pieces:
                    if piece is HANG_UP:
                        return writer.close()
                    writer.write(piece)
                    await writer.drain()
                    await asyncio.sleep(0)
        return writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        pool = Pool(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", 30, silence)
        try:
            yield pool, writers
        finally:
            pool.close()


async def whole(response):
    body = b""
    while chunk := await response.read():
        body += chunk
    return body


async def fetch(pool):
    return await whole(await pool.request("/", [], b"{}"))


@pytest.mark.parametrize("seed", range(20))
async def test_a_body_is_the_same_however_it_is_cut_up_and_read(seed):
    rng = random.Random(seed)
    chunks = [rng.randbytes(rng.choice([1, 9, 5000, 300_000])) for _ in range(rng.randint(1, 6))]
    wire = CHUNKED + b"".join(b"%x\r\n%s\r\n" % (len(c), c) for c in chunks) + b"0\r\n\r\n"
    cuts = [0, *sorted(rng.choices(range(len(wire)), k=6) + rng.choices(range(60), k=3)), None]
    body = b"".join(chunks)
    async with scripted(*(wire[slice(*cuts[at : at + 2])] for at in range(10))) as (pool, opened):
        for _ in range(2):
            response, read = await pool.request("/", [], b"{}"), b""
            for _ in range(3):
                size = rng.randint(0, len(body) - len(read))
                read += await response.readexactly(size)
            assert read + await whole(response) == body
            with pytest.raises(asyncio.IncompleteReadError):
                await response.readexactly(1)
        assert len(opened) == 1


@pytest.mark.parametrize(
    ("pieces", "connections"),
    [
        ([b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n", HELLO], 1),
        ([CHUNKED + b"5\r\nhello\r\n0\r\nLink: x\r\n\r\n"], 1),
        ([b"HTTP/1.0 200 OK\r\n\r\nhel", b"lo", HANG_UP], 2),
        ([HELLO.replace(OK, OK + b"Connection: close\r\n")], 2),
        ([HELLO + HELLO.replace(b"hello", b"stray")], 2),
    ],
    ids=["interim answer", "trailer", "no length", "close", "second answer"],
)
async def test_each_request_gets_its_own_answer(pieces, connections):
    async with scripted(*pieces) as (pool, opened):
        for _ in range(2):
            response = await pool.request("/", [], None)
            assert (response.status, await whole(response)) == (200, b"hello")
            assert not response.header(b"link")
        assert len(opened) == connections


@pytest.mark.parametrize(
    ("pieces", "cause"),
    [
        ([HANG_UP], "hung up"),
        ([HELLO[:-1], HANG_UP], "hung up"),
        ([CHUNKED + b"5\r\nhello\r\n", HANG_UP], "hung up"),
        ([b"SSH-2.0-secret\r\n"], "not HTTP"),
        ([OK + b"X: " + b"x" * 100_000], "too long"),
        ([], "silent"),
        ([CHUNKED], "silent"),
    ],
)
async def test_a_broken_answer_never_passes_for_a_whole_one(pieces, cause):
    async with scripted(*pieces, silence=0.1 if cause == "silent" else 30) as (pool, _):
        with pytest.raises(UnavailableError, match=cause):
            await fetch(pool)
        assert not pool.open


async def test_a_slow_reader_holds_the_server_back_and_is_not_taken_for_its_silence():
    size = 64 * BUFFERED_BYTES
    head = OK + b"Content-Length: %d\r\n\r\n" % size
    async with scripted(head + bytes(size), silence=1) as (pool, _):
        response = await pool.request("/", [], None)
        await asyncio.sleep(1.5)
        rest = size - len(await response.read())
        assert rest > size / 2
        assert len(await response.readexactly(rest)) == rest


async def test_a_cancelled_or_closed_request_hangs_up_and_a_finished_one_does_not():
    async with scripted() as (pool, _):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(fetch(pool), 0.05)
        assert not pool.open
    async with scripted(CHUNKED) as (pool, _):
        (await pool.request("/", [], None)).close()
        assert not pool.open
    async with scripted(HELLO) as (pool, opened):
        first = await pool.request("/", [], None)
        assert await whole(first) == b"hello"
        second = asyncio.ensure_future(fetch(pool))
        await asyncio.sleep(0)
        first.close()
        assert (await second, len(opened)) == (b"hello", 1)


async def test_an_idle_connection_is_let_go(monkeypatch):
    monkeypatch.setattr(http_client, "IDLE_SECONDS", 0.05)
    async with scripted(HELLO) as (pool, _):
        await fetch(pool)
        await asyncio.sleep(0.3)
        assert not (pool.open or pool.idle)


async def test_a_header_cannot_add_another():
    async with scripted(HELLO) as (pool, opened):
        with pytest.raises(BadRequestError, match="control character"):
            await pool.request("/", [(b"authorization", b"key\r\nx-persist3-layers: 1")], None)
        assert not opened


async def test_tls_checks_the_certificate_and_the_request_arrives_whole(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    command = [need("openssl"), "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=t"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    await asyncio.to_thread(subprocess.run, command, check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)

    async def echo(request):
        return web.Response(body=request.headers["x-name"].encode() + await request.read())

    app = web.Application()
    app.router.add_post("/under/v1/x", echo)
    server = TestServer(app)
    await server.start_server(ssl=context)
    root, body = f"https://127.0.0.1:{server.port}/under", bytes(900_000)
    with pytest.raises(UnavailableError, match="SSLCertVerificationError"):
        await Pool(root, 30, 30).connect()
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    pool = Pool(root, 30, 30)
    response = await pool.request("/v1/x", [(b"x-name", "Zoë".encode())], body)
    assert await whole(response) == "Zoë".encode() + body
    pool.close()
    await server.close()
