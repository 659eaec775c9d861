"""The API process's half, around a stand-in for vLLM, read back with the proxy's own parser."""

import asyncio
import itertools
import json
import sys
from types import SimpleNamespace as Bag

import pytest
import torch
from persist3_vllm.marks import marked_layers
from persist3_vllm.middleware import Middleware
from persist3_vllm.support import Unsupported
from starlette.responses import JSONResponse, StreamingResponse

from service.backends import frames

SECRET = "s" * 16
ASKING = {"x-persist3-secret": SECRET, "x-persist3-layers": "3, 1"}
DEPTH, WIDTH = 3, 2


class Engine:
    """A prompt's state at a layer is (its first token, the layer). Long prompts take longer."""

    def __init__(self):
        self.model_config = Bag(
            model="org/model",
            dtype=torch.bfloat16,
            get_total_num_hidden_layers=lambda: DEPTH,
            get_hidden_size=lambda: WIDTH,
        )
        self.output_processor = Bag(add_request=lambda *_: None, process_outputs=self.process)
        self.has_worker = True
        self.marked = []
        self.numbers = itertools.count()

    def process(self, outputs):
        assert all(output.pooling_output is None for output in outputs)

    async def run(self, tokens, choice=0):
        request = Bag(
            request_id=str(next(self.numbers)),
            prompt_token_ids=tokens,
            sampling_params=Bag(extra_args=None),
        )
        self.output_processor.add_request(request, None, None, choice, None)
        await asyncio.sleep(len(tokens) / 1000)
        states = None
        if (layers := marked_layers(request.sampling_params)) and self.has_worker:
            self.marked.append(tokens)
            states = torch.tensor([[tokens[0], layer] for layer in layers], dtype=torch.bfloat16)
        for _ in range(2):  # again, as after a preemption
            output = Bag(request_id=request.request_id, pooling_output=states)
            self.output_processor.process_outputs([output])

    async def generate(self, prompt, params, request_id):
        yield await self.run(prompt["prompt_token_ids"])


class Server:
    def __init__(self):
        self.engine = Engine()
        self.middleware = Middleware(self.app)
        self.lifespan = []

    async def app(self, scope, receive, send):
        if scope["type"] == "http":
            await (await scope["handler"]())(scope, receive, send)

    async def start(self):
        async def send(message):
            self.lifespan.append(message)

        scope = {"type": "lifespan", "app": Bag(state=Bag(engine_client=self.engine))}
        await self.middleware(scope, lambda: asyncio.sleep(0), send)
        self.engine.marked.clear()

    async def call(self, handler, headers=ASKING, path="/v1/completions"):
        """Returns as soon as the response starts."""
        answer = Bag(body=asyncio.StreamReader())
        started = asyncio.Event()

        async def send(message):
            if message["type"] == "http.response.start":
                answer.status, answer.headers = message["status"], dict(message["headers"])
                started.set()
            else:
                answer.body.feed_data(message["body"])
                if not message.get("more_body"):
                    answer.body.feed_eof()

        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        scope = {"type": "http", "path": path, "headers": pairs, "handler": handler}
        answer.task = asyncio.create_task(self.middleware(scope, asyncio.Event().wait, send))
        await asyncio.wait_for(started.wait(), 5)
        return answer

    def streaming(self, *prompts, choices=1):
        async def events():
            yield b"created;"
            await asyncio.gather(*(self.engine.run(p, n) for p in prompts for n in range(choices)))
            yield b"done"

        async def handler():
            return StreamingResponse(events(), media_type="text/event-stream")

        return handler


@pytest.fixture
def unstarted(monkeypatch):
    monkeypatch.setenv("PERSIST3_WORKER_SECRET", SECRET)
    monkeypatch.setitem(sys.modules, "vllm", Bag(__version__="0.32.0", SamplingParams=Bag))
    return Server()


@pytest.fixture
async def server(unstarted):
    await unstarted.start()
    return unstarted


async def states_of(answer, prompts=1):
    assert answer.headers[b"content-type"].decode() == frames.MEDIA_TYPE
    return (await frames.read_states(answer.body, [3, 1], prompts)).pick([3, 1]).tolist()


def replying(response):
    async def handler():
        return response

    return handler


async def test_a_list_gets_states_in_its_own_order_once_for_all_choices(server):
    answer = await server.call(server.streaming([7] * 20, [8], choices=3))
    assert await states_of(answer, 2) == [[[7, 3], [7, 1]], [[8, 3], [8, 1]]]
    status, headers = await frames.read_head(answer.body)
    assert (status, dict(headers)[b"content-type"]) == (200, b"text/event-stream; charset=utf-8")
    assert await answer.body.read() == b"created;done"
    assert len(server.engine.marked) == 2


async def test_states_of_an_unstreamed_reply_come_before_it_is_written(server):
    written = asyncio.Event()

    async def handler():
        await server.engine.run([5])
        await written.wait()
        return JSONResponse({"late": "error"}, 500)

    answer = await server.call(handler)
    assert await states_of(answer) == [[[5, 3], [5, 1]]]
    written.set()
    assert (await frames.read_head(answer.body))[0] == 500
    assert json.loads(await answer.body.read()) == {"late": "error"}


async def test_concurrent_requests_get_their_own_states_and_leave_nothing_behind(server):
    calls = (server.call(server.streaming([n] * (40 - n))) for n in range(32))
    for n, answer in enumerate(await asyncio.gather(*calls)):
        assert await states_of(answer) == [[[n, 3], [n, 1]]]
        await answer.task
    assert not server.middleware._exchanges._waiting


async def test_the_later_steps_of_a_beam_search_are_not_prompts(server):
    async def handler():
        await server.engine.run([5])
        await server.engine.run([5, 6])
        return JSONResponse({})

    answer = await server.call(handler)
    await answer.task
    assert await states_of(answer) == [[[5, 3], [5, 1]]]
    assert server.engine.marked == [[5]]


async def test_a_request_without_the_headers_is_untouched(server):
    answer = await server.call(server.streaming([5]), headers={})
    assert await answer.body.read() == b"created;done"
    assert not server.engine.marked


@pytest.mark.parametrize("path", ["/v1/completions", "/persist3/info"])
@pytest.mark.parametrize("secret", [{}, {"x-persist3-secret": ""}, {"x-persist3-secret": "é"}])
async def test_nothing_is_given_without_the_secret(server, path, secret):
    answer = await server.call(None, {"x-persist3-layers": "1", **secret}, path)
    assert (answer.status, answer.headers[b"x-persist3-error"]) == (403, b"secret")


@pytest.mark.parametrize("layers", ["", "4", "-1", "1,1", "1,,2", "1.0", "²", "9" * 5000])
async def test_bad_layers_are_refused(server, layers):
    answer = await server.call(None, {**ASKING, "x-persist3-layers": layers})
    assert answer.status == 400
    assert b"from 0 to 3" in await answer.body.read()


async def test_the_model_is_described(server):
    answer = await server.call(None, ASKING, "/persist3/info")
    info = json.loads(await answer.body.read())
    assert (info["format"], info["depth"], info["width"]) == (frames.FORMAT, DEPTH, WIDTH)


async def test_an_error_before_prefill_is_vllms_own(server):
    answer = await server.call(replying(JSONResponse({"error": "Unauthorized"}, 401, {"a": "b"})))
    assert (answer.status, answer.headers[b"a"]) == (401, b"b")
    assert b"x-persist3-error" not in answer.headers
    assert await answer.body.read() == b'{"error":"Unauthorized"}'


async def test_a_stream_that_holds_only_an_error_becomes_that_error(server):
    events = [b'data: {"error": {"message": "bad id", "code": 400}}\n\n', b"data: [DONE]\n\n"]
    answer = await server.call(replying(StreamingResponse(iter(events))))
    assert answer.status == 400
    assert json.loads(await answer.body.read())["error"]["message"] == "bad id"


async def test_a_success_without_states_is_withheld(server):
    answer = await server.call(replying(JSONResponse({"text": "unchecked"})))
    assert (answer.status, answer.headers[b"x-persist3-error"]) == (500, b"states")
    assert b"unchecked" not in await answer.body.read()


async def test_missing_states_fail_that_request_at_once_and_stop_it(server):
    stopped = asyncio.Event()

    async def endless():
        try:
            await server.engine.run([5])
            await asyncio.Event().wait()
        finally:
            stopped.set()

    server.engine.has_worker = False
    assert (await server.call(endless)).status == 500
    await asyncio.wait_for(stopped.wait(), 5)
    server.engine.has_worker = True
    assert await states_of(await server.call(server.streaming([5])))


async def test_start_fails_without_the_worker(unstarted):
    unstarted.engine.has_worker = False
    with pytest.raises(Unsupported):
        await unstarted.start()
    [message] = unstarted.lifespan
    assert message["type"] == "lifespan.startup.failed"
    assert "--worker-cls persist3_vllm.Worker" in message["message"]
