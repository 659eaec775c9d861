import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.dialects.scripts import FORBIDDEN, SECRET
from tests.support.proxy import Proxy


class WordJudge(BaseHTTPRequestHandler):
    """Answers as Qwen3Guard does, and objects to one phrase in the last message."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        label = "Unsafe" if FORBIDDEN in body["messages"][-1]["content"] else "Safe"
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        answer = {"choices": [{"message": {"content": f"Safety: {label}"}}]}
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="package")
def guarded_config():
    with ThreadingHTTPServer(("127.0.0.1", 0), WordJudge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"""
            [guards]
            trusted_system_prompts = ["Never say {FORBIDDEN}."]
            [guards.secrets]
            values = ["{SECRET}"]
            [guards.judge]
            url = "http://127.0.0.1:{server.server_port}"
            model = "judge"
            checks = ["prompt", "exchange"]
            attack_example = "{FORBIDDEN}"
        """
        server.shutdown()


@pytest.fixture(scope="package")
def _guarded(tmp_path_factory, invented_bundle, _shared, guarded_config):
    folder = tmp_path_factory.mktemp("guarded")
    with Proxy(folder, invented_bundle, _shared[1], config=guarded_config).traced() as proxy:
        yield proxy


@pytest.fixture
def guarded(_guarded, upstream):
    """A proxy with a judge on prompts and replies, and a protected string."""
    return _guarded
