"""The hooks, on blocks that pass the residual stream on in each of vLLM's ways."""

import pytest
import torch
from persist3_vllm.blocks import stream_arguments
from persist3_vllm.support import Unsupported
from persist3_vllm.taps import Taps, readable_layers

DEPTH, WIDTH, TOKENS = 8, 16, 6
GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Linear(WIDTH, WIDTH)


class Fused(Block):
    """As Llama's and DeepSeek's. The sum is made in place."""

    def forward(self, positions, hidden_states, residual):
        residual = hidden_states if residual is None else residual.add_(hidden_states)
        return self.mix(residual), residual


class Summed(Block):
    """As Granite's, whose `residual` is stale."""

    def forward(self, positions, hidden_states, residual):
        residual = hidden_states
        return residual + self.mix(hidden_states), residual


class Plain(Block):
    """As those of transformers, with a batch of one."""

    def forward(self, hidden_states, **_):
        return hidden_states + self.mix(hidden_states)


class Model(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = torch.nn.ModuleList(kind() for _ in range(DEPTH))
        self.norms = torch.nn.ModuleList(torch.nn.LayerNorm(1) for _ in range(DEPTH))

    def forward(self, hidden):
        hidden, residual = hidden.clone(), None
        for number, block in enumerate(self.layers):
            if isinstance(block, Plain):
                hidden = block(hidden.view(1, -1, WIDTH), positions=None)
            elif number % 2:
                hidden, residual = block(None, hidden, residual)
            else:
                hidden, residual = block(positions=None, hidden_states=hidden, residual=residual)
        return hidden

    def streams(self, hidden):
        return [hidden] + [hidden := hidden + block.mix(hidden) for block in self.layers]


def tapped(kind, device="cpu"):
    torch.manual_seed(0)
    model, taps = Model(kind).to(device), Taps(DEPTH, WIDTH, 32, 4, torch.float32, device)
    taps.install(model)
    return model, taps


def assert_copied(taps, streams, rows):
    torch.testing.assert_close(taps.tokens(TOKENS), streams[taps.token_layer])
    for layer in readable_layers(DEPTH)[:-1]:
        torch.testing.assert_close(taps.last(layer, None), streams[layer][rows])


@torch.inference_mode()
@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("kind", [Fused, Summed, Plain])
def test_a_layer_is_the_residual_stream(kind, device):
    (model, taps), given = tapped(kind, device), torch.randn(TOKENS, WIDTH, device=device)
    taps.select(True, [4, 1], readable_layers(DEPTH))
    model(given)
    assert_copied(taps, model.streams(given), [4, 1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("device", ["cpu", GPU])
def test_the_compiler_keeps_the_taps_and_their_order(device):
    with torch.inference_mode():
        (model, taps), given = tapped(Fused, device), torch.randn(TOKENS, WIDTH, device=device)
        backend = "aot_eager" if device == "cpu" else "inductor"
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        compiled(given * 2)
        taps.select(True, [5], readable_layers(DEPTH))
        compiled(given)
        assert_copied(taps, model.streams(given), [5])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("device", [GPU])
def test_a_cuda_graph_that_was_recorded_for_no_request_serves_any(device, compiled):
    with torch.inference_mode():
        (model, taps), given = tapped(Fused, device), torch.zeros(TOKENS, WIDTH, device=device)
        run = torch.compile(model, fullgraph=True) if compiled else model
        run(given)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run(given)
        for rows in ([5, 2], [0], [1, 3, 4]):
            given.normal_()
            taps.select(True, rows, readable_layers(DEPTH))
            graph.replay()
            assert_copied(taps, model.streams(given), rows)
            taps.clear(TOKENS)


class Reducing(Block):
    """As DeepSeek V3.2's, whose `hidden_states` is one worker's part of a sum."""

    def forward(self, positions, hidden_states, residual):
        return self.fused_allreduce_rms_norm(hidden_states, residual)


def test_one_workers_part_of_a_sum_is_not_read():
    def read(block, sharded):
        return [each.name for each in stream_arguments(block, sharded) if each]

    assert read(Reducing(), True) == ["residual"]
    assert read(Reducing(), False) == read(Fused(), True) == ["hidden_states", "residual"]


@torch.inference_mode()
def test_nothing_is_copied_for_a_step_without_marked_requests():
    model, taps = tapped(Fused)
    model(torch.randn(TOKENS, WIDTH))
    assert taps.tokens(TOKENS).isnan().all()


def test_a_model_that_cannot_be_tapped_is_named():
    taps = Taps(DEPTH, WIDTH, 32, 4, torch.float32, "cpu")
    with pytest.raises(Unsupported, match="Linear has no list of 8 blocks"):
        taps.install(torch.nn.Linear(1, 1))
    with pytest.raises(Unsupported, match="Linear takes no `hidden_states`"):
        taps.install(torch.nn.ModuleList(torch.nn.Linear(1, 1) for _ in range(DEPTH)))
    taps.select(True, [], [])
    with pytest.raises(Unsupported, match="not one state a token"):
        taps.copy(taps.token_layer, torch.zeros(TOKENS, 4, WIDTH), None)


def test_a_70b_models_buffers_take_under_a_hundredth_of_a_gpus_kv_cache():
    """With vLLM's limits for an H100, on which a quarter of that model leaves about 35 GB."""
    assert Taps(80, 8192, 8192, 1024, torch.bfloat16, "meta").nbytes < 35e9 / 100
