"""Heads that no body follows at once."""

import orjson

from tests.support.proxy import chat_body, raw_chat


def test_a_head_with_no_body_is_sent(proxy):
    with proxy.connect(b"HEAD /healthz HTTP/1.1\r\nHost: h\r\n\r\n") as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")
        connection.sendall(b"HEAD /healthz HTTP/1.1\r\nHost: h\r\nConnection: close\r\n\r\n")
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")


def test_a_client_that_waits_to_be_asked_for_its_body_is_asked(proxy):
    body = orjson.dumps(chat_body("Hello"))
    head = b"Expect: 100-continue\r\nContent-Length: %d" % len(body)
    with proxy.connect(raw_chat(head, b"")) as connection:
        assert connection.recv(4096) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")
