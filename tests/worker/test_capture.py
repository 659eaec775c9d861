"""The worker's half, driven by a scheduler in miniature whose states spell out their origin."""

from types import SimpleNamespace as Bag

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from persist3_vllm.capture import Capture, attach
from persist3_vllm.marks import marked

DEPTH = 4


def new_request(number, tokens, layers, computed=0):
    params = Bag(extra_args=None)
    return Bag(
        req_id=str(number),
        prompt_token_ids=[0] * tokens,
        sampling_params=marked(params, layers) if layers else params,
        num_computed_tokens=computed,
    )


def run_step(capture, spans, new=(), finished=(), v2=False, taps=DEPTH):
    """`spans` maps a request id to (first position, count). Each row is (id, position, layer)."""
    cached = [request_id for request_id in spans if request_id not in {n.req_id for n in new}]
    step = Bag(
        finished_req_ids=set(finished),
        scheduled_new_reqs=list(new),
        scheduled_cached_reqs=Bag(
            req_ids=cached, num_computed_tokens=[spans[request_id][0] for request_id in cached]
        ),
        num_scheduled_tokens={request_id: count for request_id, (_, count) in spans.items()},
    )
    batch = Bag(req_ids=list(reversed(spans)))
    rows = [(int(i), spans[i][0] + k) for i in batch.req_ids for k in range(spans[i][1])]
    rows += [(-1, -1)] * 3  # padding, as for a CUDA graph
    outputs = [torch.tensor([(*row, layer) for row in rows]) for layer in range(DEPTH + 1)]
    state = Bag(aux_hidden_states=outputs[:taps], hidden_states=outputs[-1])
    runner = Bag(execute_model_state=state)
    (state if v2 else runner).input_batch = batch
    return {request_id: rows.tolist() for request_id, rows in capture.read(step, runner).items()}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.randoms(use_true_random=False), st.booleans())
def test_each_prompt_yields_its_last_token_under_any_schedule(random, v2):
    capture = Capture(DEPTH)
    lengths = {str(number): random.randint(1, 12) for number in range(5)}
    layers = {i: random.sample(range(DEPTH + 1), random.randint(0, 3)) for i in lengths}
    computed = {}
    for _ in range(25):
        spans, new = {}, []
        for i in random.sample(sorted(lengths), random.randint(1, 5)):
            first = i not in computed
            if first or random.random() < 0.1:  # admitted or preempted; part may be cached
                computed[i] = random.randrange(lengths[i])
                if first or v2:
                    new.append(new_request(i, lengths[i], layers[i], computed[i]))
            spans[i] = (computed[i], random.randint(1, max(1, lengths[i] - computed[i])))
            computed[i] += spans[i][1]
        assert run_step(capture, spans, new, v2=v2) == {
            i: [[int(i), lengths[i] - 1, layer] for layer in layers[i]]
            for i in spans
            if layers[i] and computed[i] == lengths[i]
        }


def test_a_finished_requests_id_can_be_used_again():
    capture = Capture(DEPTH)
    assert run_step(capture, {"1": (0, 2)}, [new_request(1, 2, [1])])
    assert not run_step(capture, {"1": (0, 2)}, [new_request(1, 2, None)], finished=["1"])


@pytest.mark.parametrize("forged", ["\x01\x00", [1, 2], 1, {"a": 1}])
def test_no_json_value_marks_a_prompt(forged):
    request = new_request(1, 2, [1])
    request.sampling_params.extra_args = dict.fromkeys(request.sampling_params.extra_args, forged)
    assert not run_step(Capture(DEPTH), {"1": (0, 2)}, [request])


def test_a_fault_is_logged_and_the_next_step_works(caplog):
    capture = Capture(DEPTH)
    assert not run_step(capture, {"1": (0, 2)}, [new_request(1, 2, [1])], taps=DEPTH - 1)
    assert "expected 5 outputs" in caplog.text
    assert run_step(capture, {"2": (0, 2)}, [new_request(2, 2, [4])]) == {"2": [[2, 1, 4]]}


def test_states_are_attached_in_the_order_of_the_output():
    assert attach(Bag(req_ids=["a", "b"]), {"b": "states"}).pooler_output == [None, "states"]
    assert attach(None, {"b": "states"}) is None
