"""Commands for a running server, given the wrong server or no id."""

import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("PERSIST3_ADMIN_TOKEN", "a-token-for-these-tests")


@pytest.mark.parametrize("stream", ["", ".", ".."])
def test_an_id_cannot_name_another_route(command, model_server, stream):
    result = command("review", "erase", "--stream", stream, "--url", model_server.url)
    assert (result.code, model_server.seen) == (2, [])
    assert "is not an id" in result.err


@pytest.mark.parametrize("answer", ["<html>", '{"status": "ok"}'])
def test_another_server_is_not_taken_for_the_operator_port(command, tmp_path, answer):
    (tmp_path / "admin").mkdir()
    (tmp_path / "admin" / "streams").write_text(answer)
    pages = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), pages) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        result = command("streams", "list", "--admin-port", server.server_port)
    assert result.code == 2
    assert "Is it the operator port?" in result.err
