"""Clients that are slow, greedy or unusual, on raw sockets."""

import socket
import sys
import time
from contextlib import ExitStack, suppress
from http.client import HTTPResponse
from pathlib import Path

import orjson
import pytest

from service.http.connection import HEAD_BYTES
from tests.support.programs import eventually
from tests.support.proxy import KEY, chat_body, raw_chat
from tests.support.upstream import REPLY

HELLO = orjson.dumps(chat_body("Hello"))
STREAMED = orjson.dumps(chat_body("Hello", stream=True))
LENGTH = b"Content-Length: %d" % len(HELLO)


def answer_on(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


def is_dropped(connection, filler, times):
    try:
        for _ in range(times):
            connection.sendall(filler)
            time.sleep(0.05 if len(filler) < 10 else 0)
    except ConnectionError:
        return True
    return False


@pytest.mark.parametrize(
    ("head", "body", "status"),
    [
        (b"Content-Length: 999999999999", b"", 413),
        (b"Transfer-Encoding: chunked", b"20000\r\n" + b" " * 0x20000 + b"\r\n", 413),
        (b"Content-Length: 10", b"{", 408),
        (b"Content-Length: 2\r\nContent-Encoding: gzip", b"{}", 415),
        (b"X-Long: " + b"x" * HEAD_BYTES + b"\r\n" + LENGTH, HELLO, 400),
        (b"Authorization: a\r\nAuthorization: b\r\n" + LENGTH, HELLO, 400),
    ],
    ids=["declared", "chunked", "slow", "compressed", "long head", "two keys"],
)
def test_a_request_past_a_limit_is_refused_before_it_ends(hasty, head, body, status):
    with hasty[0].connect(raw_chat(head, body)) as connection:
        assert answer_on(connection)[0] == status


@pytest.mark.parametrize(
    ("start", "filler"),
    [
        (b"POST /", b"x"),
        (b"POST / HTTP/1.1\r\nX: ", b"x"),
        (b"POST / HTTP/1.1\r\n", b"X: y\r\n"),
        (raw_chat(b"Transfer-Encoding: chunked", b"0\r\nX: "), b"x"),
    ],
    ids=["path", "one header", "many headers", "trailer"],
)
def test_a_head_without_end_is_cut_off(proxy, start, filler):
    with proxy.connect(start) as connection:
        assert is_dropped(connection, filler * (2**16 // len(filler)), 400)


@pytest.mark.parametrize(
    "start",
    [b"", b"POST / HTTP/1.1\r\nX: ", raw_chat(b"Content-Length: 999999999")],
    ids=["nothing", "head", "refused body"],
)
def test_a_client_that_never_finishes_is_dropped(hasty, start):
    with hasty[0].connect(start) as connection:
        if start:
            assert is_dropped(connection, b"x", 300)
        else:
            with suppress(ConnectionError):
                assert connection.recv(1) == b""


def test_neither_an_idle_connection_nor_a_slow_model_counts_against_the_client(hasty):
    proxy, server = hasty
    server.script.pause = 0.6
    with (
        proxy.connect(raw_chat(body=HELLO)) as idle,
        proxy.connect(raw_chat(body=STREAMED)) as slow,
    ):
        assert answer_on(idle)[0] == 200
        assert answer_on(slow)[1].endswith(b"[DONE]\n\n")
        idle.sendall(raw_chat(body=HELLO))
        assert answer_on(idle)[0] == 200


@pytest.mark.skipif(sys.platform != "linux", reason="reads the state of a TCP connection")
@pytest.mark.parametrize("body", [HELLO, STREAMED], ids=["whole", "streamed"])
def test_a_client_that_stops_reading_frees_the_model_and_its_socket(hasty, body):
    def is_held():
        ends = f":{proxy.port:04X} 0100007F:{connection.getsockname()[1]:04X} 01"  # established
        return ends in Path("/proc/net/tcp").read_text()

    proxy, server = hasty
    server.script.chunks = [b"data: " + b"x" * 2**16 + b"\n\n"] * 400
    with proxy.connect(raw_chat(body=body)) as connection:
        assert connection.recv(12).endswith(b"200")
        assert is_held()
        eventually(lambda: not is_held(), 15)
        assert body is HELLO or server.seen[0].left.wait(20)


def test_a_slow_reader_gets_all_of_a_long_reply(hasty):
    proxy, server = hasty
    server.script.chunks = [b"x" * 2**20] * 24
    with proxy.connect(raw_chat(body=HELLO)) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**18)
        response = HTTPResponse(connection)
        response.begin()
        for _ in range(24):
            assert len(response.read(2**20)) == 2**20
            time.sleep(0.1)


def test_pipelined_requests_are_not_queued(hasty):
    proxy, server = hasty
    with proxy.connect(raw_chat(body=HELLO) * 50) as connection:
        assert answer_on(connection)[0] == 200
        assert connection.recv(1) == b""
    assert len(server.seen) == 1


def test_an_offer_of_http_2_is_declined_and_the_request_served(proxy):
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEA\r\n"
    with proxy.connect() as connection:
        for _ in range(2):
            connection.sendall(raw_chat(offer + LENGTH, HELLO))
            assert REPLY.encode() in answer_on(connection)[1]
        connection.sendall(b"CONNECT 127.0.0.1:1 HTTP/1.1\r\n\r\n")
        assert answer_on(connection)[0] == 400


def test_huge_bodies_use_up_their_budget_and_shut_out_no_usual_request(proxy):
    def is_full(uploads):
        for _ in range(uploads):
            stack.enter_context(proxy.connect(unfinished))
        time.sleep(0.2)
        return proxy.chat("long " * 50_000, "greedy").status_code == 429

    unfinished = raw_chat(b"Content-Length: %d" % 2**24, b" " * (2**24 - 1))
    with ExitStack() as stack:
        # An upload that is still arriving can get the 429 instead, and is then replaced.
        assert any(map(is_full, [16] + [1] * 20))
        assert not proxy.refuses("Hello", "usual")
    eventually(lambda: proxy.chat("long " * 50_000, "greedy").status_code == 200)


def test_the_upstream_sees_only_the_key_that_names_the_stream(proxy, upstream):
    proxy.chat("Hello", headers={"X-Api-Key": "another", "X-Name": "José".encode()})
    seen = {name.lower(): value for name, value in upstream.seen[0].headers.items()}
    assert (seen["authorization"], seen["x-name"]) == (f"Bearer {KEY}", "José")
    assert "x-api-key" not in seen


def test_only_the_listed_pages_are_let_in(hasty):
    for page, allowed in (("https://chat.example", True), ("https://other.example", False)):
        headers = hasty[0].chat("Hello", headers={"Origin": page}).headers
        assert headers.get("access-control-allow-origin") == (page if allowed else None)
