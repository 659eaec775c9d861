"""The benchmark's bookkeeping. Its timings are no business of the tests."""

import json

import pytest

from benchmarks import overhead, tables
from benchmarks.__main__ import run


def test_a_failed_section_keeps_its_earlier_figures_and_stops_no_other():
    async def breaks():
        raise RuntimeError

    async def works():
        return {"stall": "new"}

    results, saved = {"pages": "old", "stall": "old"}, []
    failed = run({"pages": breaks, "stall": works}, results, lambda: saved.append(dict(results)))
    assert failed == ["pages"]
    assert [(each["pages"], each["stall"]) for each in saved] == [("old", "new")]
    assert list(results["conditions"]) == ["stall"]


def test_a_ratio_is_to_the_best_peer_at_that_figure_and_never_to_the_forwarder():
    def figures(latency, cpu):
        return {"latency_ms": latency, "cpu_ms": cpu, "stream_cpu_ms": 10 * cpu}

    ours = {"relay": figures(1, 1), "stack": figures(2, 2), "forwarder": figures(0.1, 0.1)}
    assert set(overhead.ratios(ours).values()) == {None}
    found = overhead.ratios(ours | {"litellm": figures(8, 5), "nemoguardrails": figures(4, 10)})
    assert (found["relay_latency_to_best_peer"], found["relay_cpu_to_best_peer"]) == (0.25, 0.2)
    assert (found["stack_latency_to_litellm"], found["stack_stream_cpu_to_best_peer"]) == (
        0.25,
        0.4,
    )


@pytest.mark.parametrize("page", tables.DOCS, ids=lambda page: page.name)
def test_the_saved_results_fill_every_table_of_the_docs_once(page):
    results = json.loads(tables.RESULTS.read_text())
    filled = tables.fill(page.read_text(), results)
    assert tables.fill(filled, results) == filled
    assert filled.count("\n\n<!-- end -->") == filled.count("<!--") / 2 > 0
