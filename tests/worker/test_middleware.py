"""The API process's half, around a stand-in for vLLM, read back with the proxy's own parser."""

import asyncio
import itertools
import json
import sys
from types import SimpleNamespace as Bag

import numpy as np
import pytest
import torch
from persist3_vllm import wire
from persist3_vllm.heads import in_bytes
from persist3_vllm.marks import STATES, mark_of
from persist3_vllm.middleware import Middleware
from persist3_vllm.reports import Report
from persist3_vllm.support import Unsupported
from starlette.requests import Request
from starlette.responses import JSONResponse, StreamingResponse

from service.backends import frames

SECRET = "s" * 16
ASKING = {"x-persist3-secret": SECRET, "x-persist3-layers": "3, 1"}
DEPTH, WIDTH = 3, 2
WEIGHTS = np.ones(WIDTH + 1, "f4").tobytes()
HEADS = wire.heads_id(WEIGHTS)
SCORING = ASKING | {"x-persist3-tokens": f"2 {HEADS}"}
VOCABULARY = [b"<think>", b"</think>", b"\n", *(b" %d" % n for n in range(3, 50))]


class Engine:
    """A prompt's state at a layer is (its first token, the layer), and a score is its position.

    Long prompts take longer.
    """

    def __init__(self):
        self.model_config = Bag(
            model="org/model",
            dtype=torch.bfloat16,
            get_total_num_hidden_layers=lambda: DEPTH,
            get_hidden_size=lambda: WIDTH,
            get_vocab_size=lambda: len(VOCABULARY),
        )
        self.vllm_config = Bag(parallel_config=Bag(worker_cls="persist3_vllm.Worker"))
        self.output_processor = Bag(
            add_request=lambda *_: None, process_outputs=self.process, request_states=set()
        )
        self.state = lambda token, layer: [token, layer]
        self.damage = lambda report: report
        self.recomputes = ""
        self.requests, self.sent = [], []
        self.numbers = itertools.count()

    def get_tokenizer(self):
        return Bag(encode=lambda text: [9, 8])

    async def collective_rpc(self, name, args=()):
        self.sent.append(args)
        return [{"recomputes": self.recomputes, "buffer_bytes": 1}]

    def process(self, outputs):
        assert all(output.pooling_output is None for output in outputs)

    async def run(self, tokens, choice=0, steps=([4],), salt=None, media=None):
        request = Bag(
            request_id=str(next(self.numbers)),
            prompt_token_ids=tokens,
            sampling_params=Bag(extra_args=None, skip_reading_prefix_cache=False),
            cache_salt=salt,
            mm_features=media,
        )
        self.output_processor.add_request(request, None, None, choice, None)
        self.output_processor.request_states.add(request.request_id)
        self.requests.append(request)
        await asyncio.sleep(len(tokens) / 1000)
        mark, length = mark_of(request.sampling_params), len(tokens)
        for number, new in enumerate(steps, 1):
            length += len(new)
            packed = None
            # Each report starts from the beginning, as one does after a preemption.
            if report := mark and self.damage(self.report(mark, tokens[0], length - 1)):
                packed = torch.frombuffer(bytearray(report.pack()[2]), dtype=torch.uint8)
            if number == len(steps):
                self.output_processor.request_states.remove(request.request_id)
            output = Bag(request_id=request.request_id, pooling_output=packed, new_token_ids=new)
            self.output_processor.process_outputs([output])
            await asyncio.sleep(0)

    def report(self, mark, token, end):
        states = torch.tensor([self.state(token, n) for n in mark.layers], dtype=torch.bfloat16)
        rows = np.arange(mark.first, end if mark.heads else 0, dtype="f4")
        if mark.heads == wire.heads_id(bytes(4 * (WIDTH + 1))):  # those of the trial
            rows *= 0
        if mark.heads == STATES:
            rows = in_bytes(torch.tensor([[token, 2]] * end)).numpy()
        return Report(mark.first, states.view(torch.int16).numpy().tobytes(), rows.tobytes())

    async def generate(self, prompt, params, request_id):
        yield await self.run(prompt["prompt_token_ids"], steps=[[4]] * params.max_tokens)


class Server:
    def __init__(self):
        self.engine = Engine()
        self.middleware = Middleware(self.app)
        self.lifespan = []

    async def app(self, scope, receive, send):
        if scope["type"] == "http":
            self.body = await Request(scope, receive).body()
            await (await scope["handler"]())(scope, receive, send)

    async def start(self):
        async def send(message):
            self.lifespan.append(message)

        scope = {"type": "lifespan", "app": Bag(state=Bag(engine_client=self.engine))}
        await self.middleware(scope, lambda: asyncio.sleep(0), send)
        self.engine.requests.clear()
        self.engine.sent.clear()

    async def call(self, handler, headers=ASKING, path="/v1/completions", body=b"{}"):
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
        received = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": body})
        answer.task = asyncio.create_task(self.middleware(scope, received.get, send))
        await asyncio.wait_for(started.wait(), 5)
        return answer

    def streaming(self, *prompts, choices=1, **more):
        async def events():
            yield b"created;"
            await asyncio.gather(
                *(self.engine.run(p, n, **more) for p in prompts for n in range(choices))
            )
            yield b"done"

        async def handler():
            return StreamingResponse(events(), media_type="text/event-stream")

        return handler


@pytest.fixture
def unstarted(monkeypatch):
    monkeypatch.setenv("PERSIST3_WORKER_SECRET", SECRET)
    monkeypatch.setitem(sys.modules, "vllm", Bag(__version__="0.32.0", SamplingParams=Bag))
    info = Bag(from_huggingface=lambda _: Bag(decoded_vocab=VOCABULARY))
    monkeypatch.setitem(sys.modules, "xgrammar", Bag(TokenizerInfo=info))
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
    assert not server.middleware._engine.exchanges._sequences


async def test_the_later_steps_of_a_beam_search_are_not_prompts(server):
    async def handler():
        await server.engine.run([5])
        await server.engine.run([5, 6])
        return JSONResponse({})

    answer = await server.call(handler)
    await answer.task
    assert await states_of(answer) == [[[5, 3], [5, 1]]]


async def test_a_request_without_the_headers_is_untouched(server):
    answer = await server.call(server.streaming([5]), headers={})
    assert await answer.body.read() == b"created;done"
    assert mark_of(server.engine.requests[0].sampling_params) is None


@pytest.mark.parametrize("path", ["/v1/completions", "/persist3/info"])
@pytest.mark.parametrize("secret", [{}, {"x-persist3-secret": ""}, {"x-persist3-secret": "é"}])
async def test_nothing_is_given_without_the_secret(server, path, secret):
    answer = await server.call(None, {"x-persist3-layers": "1", **secret}, path)
    assert (answer.status, answer.headers[b"x-persist3-error"]) == (403, b"secret")


@pytest.mark.parametrize("layers", ["", "0", "4", "-1", "1,1", "1,,2", "1.0", "²", "9" * 5000])
async def test_bad_layers_are_refused(server, layers):
    answer = await server.call(None, {**ASKING, "x-persist3-layers": layers})
    assert answer.status == 400
    assert b"out of [1, 2, 3]" in await answer.body.read()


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

    server.engine.damage = lambda report: None
    assert (await server.call(endless)).status == 500
    await asyncio.wait_for(stopped.wait(), 5)
    server.engine.damage = lambda report: report
    assert await states_of(await server.call(server.streaming([5])))


async def test_start_fails_without_the_worker(unstarted):
    unstarted.engine.vllm_config.parallel_config.worker_cls = "auto"
    with pytest.raises(Unsupported):
        await unstarted.start()
    [message] = unstarted.lifespan
    assert message["type"] == "lifespan.startup.failed"
    assert "--worker-cls persist3_vllm.Worker" in message["message"]


@pytest.mark.parametrize(
    ("state", "why"),
    [
        (lambda token, layer: [token, np.nan if layer == 1 else layer], "pass through every tap"),
        (lambda token, layer: [token, -layer], "other states"),  # than the tokens' own
        (lambda token, layer: [token, 2] if layer > 1 else [-2, token], "other states"),
    ],
)
async def test_start_fails_if_the_taps_do_not_read_the_residual_stream(unstarted, state, why):
    unstarted.engine.state = state
    with pytest.raises(Unsupported, match=why):
        await unstarted.start()


async def scoring(server, handler, **more):
    """With the weights, as the proxy sends a request after a 409."""
    headers = SCORING | {f"x-persist3-{name}": value for name, value in more.items()}
    headers["x-persist3-weights"] = str(len(WEIGHTS))
    return await server.call(handler, headers, body=WEIGHTS + b"{}")


async def tokens_of(answer):
    await states_of(answer)
    return await frames.read_tokens(answer.body, HEADS, np.dtype(("<f4", (1,))))


async def test_unknown_heads_are_asked_for_and_reach_the_workers_once(server):
    answer = await server.call(None, SCORING)
    assert (answer.status, answer.headers[b"x-persist3-error"]) == (409, b"heads")
    for _ in range(2):
        assert await tokens_of(await scoring(server, server.streaming([7, 8])))
        assert server.body == b"{}"
    found = await tokens_of(await server.call(server.streaming([7, 10]), SCORING))
    assert (found.text, found.sizes.tolist(), found.values.tolist()) == (
        b" 7 10",
        [2, 3],
        [[0], [1]],
    )
    assert server.engine.sent == [(HEADS, WEIGHTS)]


@pytest.mark.parametrize("size", ["", "0", "5", "-1"])
async def test_bad_weights_are_refused(server, size):
    answer = await server.call(None, SCORING | {"x-persist3-weights": size}, body=WEIGHTS)
    assert (answer.status, server.engine.sent) == (400, [])


async def test_only_requests_with_the_same_heads_and_salt_share_cached_blocks(server):
    for salt in (None, None, "mine"):
        await (await scoring(server, server.streaming([7], choices=2, salt=salt))).task
    other = bytes(2 * len(WEIGHTS))
    headers = {"x-persist3-tokens": f"2 {wire.heads_id(other)}", "x-persist3-weights": "24"}
    await (await server.call(server.streaming([7]), ASKING | headers, body=other)).task
    salts = [request.cache_salt for request in server.engine.requests]
    assert [salts.index(salt) for salt in salts] == [0, 0, 0, 0, 4, 4, 6]
    assert not {None, "mine"} & set(salts)


async def test_without_a_table_nothing_comes_from_a_cache_and_the_log_says_why(unstarted, caplog):
    unstarted.engine.recomputes = "of a connector"
    await unstarted.start()
    await (await scoring(unstarted, unstarted.streaming([7], choices=2))).task
    one, two = unstarted.engine.requests
    assert one.cache_salt != two.cache_salt
    assert one.sampling_params.skip_reading_prefix_cache
    assert "will not use the prefix cache, since of a connector" in caplog.text


@pytest.mark.parametrize("rows", [bytes(4), bytes(4) + b"\xff" * 4])
async def test_a_missing_score_fails_the_request(server, rows):
    server.engine.damage = lambda report: report._replace(rows=rows)
    answer = await scoring(server, server.streaming([7, 8]))
    assert (answer.status, answer.headers[b"x-persist3-error"]) == (500, b"states")


@pytest.mark.parametrize("ending", [[], [0, 2], [0, 2, 2, 1, 2, 2], [1]])
async def test_a_prompt_is_read_up_to_its_switch_for_reasoning(server, ending):
    found = await tokens_of(await scoring(server, server.streaming([7, 0, 8, 2, *ending])))
    assert found.text == b" 7<think> 8\n"
    assert mark_of(server.engine.requests[0].sampling_params).position == 3


async def test_an_images_tokens_have_no_text(server):
    media = [Bag(mm_position=Bag(offset=1, length=2))]
    found = await tokens_of(await scoring(server, server.streaming([7, 9, 9, 8], media=media)))
    assert found.sizes.tolist() == [2, 0, 0, 2]


async def test_a_replys_tokens_come_before_its_bytes_and_their_scores_a_token_later(server):
    steps = [4], [5, 6], [7]
    answer = await scoring(server, server.streaming([7, 8], choices=2, steps=steps), reply="1")
    await tokens_of(answer)
    parser, data = frames.ReplyFrames(1), await answer.body.read()
    head, *found = (each for n in range(len(data)) for each in parser.feed(data[n : n + 1]))
    parser.end()
    written = found[8:-4]
    assert (head[0], b"".join(found[:8]), b"".join(found[-4:])) == (200, b"created;", b"done")
    for choice in (0, 1):
        own = [(w.tokens, w.scores[:, 0].tolist(), w.ended) for w in written if w.choice == choice]
        assert own == [([b" 4"], [], False), ([b" 5", b" 6"], [2, 3], False), ([b" 7"], [4], True)]


async def test_an_unstreamed_replys_scores_do_not_wait_for_it_and_a_lost_one_is_nan(server):
    async def handler():
        await server.engine.run([7], steps=[[4]] * 12)
        await asyncio.Event().wait()

    server.engine.damage = lambda report: None if len(report.rows) == 12 else report
    answer = await scoring(server, handler, reply="1")
    await tokens_of(answer)
    parser, written = frames.ReplyFrames(1), []
    while len(written) < 5:
        written += parser.feed(await answer.body.read(1000))
    answer.task.cancel()
    np.testing.assert_equal(
        np.concatenate([w.scores for w in written[:5]])[:, 0], [1, np.nan, 3, 4]
    )


async def test_start_fails_if_decoding_passes_the_taps_by(unstarted):
    unstarted.engine.damage = lambda report: None if len(report.rows) > 8 else report
    with pytest.raises(Unsupported, match="a reply that did not pass"):
        await unstarted.start()


async def test_blocks_that_have_lost_their_scores_are_not_hit_again(server):
    server.engine.damage = lambda report: report._replace(rows=b"\xff" * 4)
    await (await scoring(server, server.streaming([7]))).task
    server.engine.damage = lambda report: report
    for _ in range(2):
        await (await scoring(server, server.streaming([7]))).task
    lost, first, second = (request.cache_salt for request in server.engine.requests)
    assert lost != first == second


async def test_an_error_in_place_of_the_first_token_is_vllms_own(server):
    async def handler():
        await server.engine.run([7], steps=[[]])
        return JSONResponse({"error": "no memory"}, 503)

    server.engine.damage = lambda report: None
    answer = await scoring(server, handler)
    assert (answer.status, await answer.body.read()) == (503, b'{"error":"no memory"}')
