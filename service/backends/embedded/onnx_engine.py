"""Runs a model of Llama's shape on ONNX Runtime, straight from its safetensors.

Each layer is a graph of its own, built when it is first needed. So reading loads and runs only
the layers that it taps, and can pause between them.
"""

import copy
import threading
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the bfloat16 of most checkpoints)
import numpy as np
from safetensors import SafetensorError, safe_open

from detector.states import Floats
from service.backends.embedded.engine import Memory, Output, Step
from service.backends.embedded.files import ModelFiles
from service.backends.embedded.graph import Function, Graph, has_gpu, int8_overflows
from service.errors import SetupError

_FAMILIES = ("llama", "mistral", "qwen2", "granite", "granitemoehybrid")
_HEAD_ROWS = 8192
_UNSUPPORTED = ("rope_scaling", "num_local_experts", "mlp_bias", "quantization_config")


def supports(config: dict[str, Any]) -> bool:
    return (
        config.get("model_type") in _FAMILIES
        and config.get("hidden_act") == "silu"
        and config.get("position_embedding_type", "rope") == "rope"
        and (config.get("rope_parameters") or {}).get("rope_type", "default") == "default"
        and set(config.get("layer_types") or ()) <= {"attention", "full_attention"}
        and not (config.get("sliding_window") and config.get("use_sliding_window", True))
        and not any(map(config.get, _UNSUPPORTED))
    )


class OnnxEngine:
    def __init__(self, files: ModelFiles, threads: int) -> None:
        self._config = config = files.config
        self._int8, self._threads = not has_gpu(), threads
        self._depth: int = config["num_hidden_layers"]
        self._heads: int = config["num_attention_heads"]
        self._kv_heads: int = config.get("num_key_value_heads") or self._heads
        self._size: int = config.get("head_dim") or config["hidden_size"] // self._heads
        try:
            paths = files.folder.glob("*.safetensors")
            self._tensors = {name: path for path in paths for name in _open(path).keys()}  # noqa: SIM118
            self._embeddings = self._stored("model.embed_tokens.weight")
        except (OSError, SafetensorError, KeyError) as error:
            raise SetupError(f"Cannot load the weights of {files.name}: {error!r}") from error
        self._building = threading.Lock()
        self._graphs: dict[tuple[str, int], Function] = {}
        theta = (config.get("rope_parameters") or config).get("rope_theta", 10000)
        self._rotations = cache(lambda length: _rotations(length, self._size, theta))

    def unrounded(self) -> OnnxEngine:
        """The same model in float32."""
        other = copy.copy(self)
        other._int8, other._graphs = False, {}
        return other

    def forward(
        self,
        steps: Sequence[Step],
        layers: Sequence[int],
        between: Callable[[], None] = lambda: None,
    ) -> list[Output]:
        deepest = max(layers)
        ends = np.cumsum([len(step.tokens) for step in steps]).tolist()
        spans = [slice(end - len(step.tokens), end) for step, end in zip(steps, ends, strict=True)]
        hidden = self._embeddings[[token for step in steps for token in step.tokens]]
        hidden = hidden.astype(np.float32) * self._config.get("embedding_multiplier", 1)
        empty = np.empty((deepest, 2 * self._kv_heads, 0, self._size), np.float16)
        contexts = [empty if step.context is None else step.context for step in steps]
        places = [
            self._places(context.shape[-2], len(step.tokens))
            for step, context in zip(steps, contexts, strict=True)
        ]
        memories: list[list[Memory]] = [[] for _ in steps]
        states = np.empty((len(hidden), len(layers), hidden.shape[1]), np.float32)
        attend = self._graph(self._attention)
        for layer in range(deepest):
            (projected,) = self._graph(self._before_attention, layer)(hidden)
            attended = []
            for span, context, place, memory in zip(spans, contexts, places, memories, strict=True):
                mixed, kept = attend(projected[span], context[layer], *place)
                attended.append(mixed)
                memory.append(kept)
            (hidden,) = self._graph(self._after_attention, layer)(hidden, np.concatenate(attended))
            if layer + 1 in layers:
                states[:, layers.index(layer + 1)] = hidden
            between()
        return [Output(states[s], np.stack(m)) for s, m in zip(spans, memories, strict=True)]

    def logits(self, state: Floats) -> Floats:
        starts = range(0, len(self._embeddings), _HEAD_ROWS)
        parts = [self._graph(self._head, n)(np.atleast_2d(state))[0] for n in starts]
        return np.concatenate(parts, axis=1).reshape(*state.shape[:-1], -1)

    def _places(self, earlier: int, new: int) -> tuple[Any, ...]:
        """Positions count from the context's start, so no prompt outgrows the model's range."""
        positions = np.arange(earlier + new)
        mask = np.where(positions > positions[earlier:, None], np.float32(-np.inf), np.float32(0))
        tables = self._rotations(1 << (earlier + new).bit_length())
        return positions[None, earlier:], positions[None], mask, *tables

    def _graph(self, build: Callable[[int], tuple[Graph, list[str]]], layer: int = 0) -> Function:
        key = build.__name__, layer
        if key not in self._graphs:
            with self._building:
                if key not in self._graphs:
                    graph, results = build(layer)
                    self._graphs[key] = graph.compile(results, self._threads, int8_overflows())
        return self._graphs[key]

    def _before_attention(self, layer: int) -> tuple[Graph, list[str]]:
        graph, at = Graph(hidden=np.float32), f"model.layers.{layer}"
        normed = self._norm(graph, "hidden", f"{at}.input_layernorm")
        names = [f"{at}.self_attn.{part}_proj" for part in "qkv"]
        scales = self._config.get("attention_multiplier", self._size**-0.5), 1, 1
        return graph, [self._linear(graph, normed, dict(zip(names, scales, strict=True)))]

    def _attention(self, _: int) -> tuple[Graph, list[str]]:
        graph = Graph(
            projected=np.float32,
            context=np.float16,
            new_places=np.int64,
            places=np.int64,
            mask=np.float32,
            cos=np.float32,
            sin=np.float32,
        )
        heads, kv_heads, size = self._heads, self._kv_heads, self._size

        def rotated(value: str, count: int, places: str) -> str:
            value = graph.reshape(value, 1, count, -1, size)
            value = graph.op("RotaryEmbedding", value, places, "cos", "sin", domain="com.microsoft")
            return graph.reshape(value, kv_heads, -1, size)

        by_head = graph.reshape("projected", -1, heads + 2 * kv_heads, size)
        by_head = graph.op("Transpose", by_head, perm=[1, 0, 2])
        queries, new = graph.split(by_head, [heads, 2 * kv_heads], axis=0)
        known = graph.op("Concat", graph.op("Cast", "context", to=_FLOAT), new, axis=1)
        keys, values = graph.split(known, [kv_heads] * 2, axis=0)
        queries, keys = rotated(queries, heads, "new_places"), rotated(keys, kv_heads, "places")
        weights = graph.op("FusedMatMul", queries, keys, transB=1, domain="com.microsoft")
        grouped = graph.op("Concat", np.array([heads]), graph.op("Shape", "mask"), axis=0)
        masked = graph.op("Add", graph.op("Reshape", weights, grouped), "mask")
        shares = graph.op("Softmax", masked, axis=-1)
        mixed = graph.op("MatMul", graph.op("Reshape", shares, graph.op("Shape", weights)), values)
        mixed = graph.op("Transpose", graph.reshape(mixed, heads, -1, size), perm=[1, 0, 2])
        return graph, [graph.reshape(mixed, -1, heads * size), graph.op("Cast", new, to=_HALF)]

    def _after_attention(self, layer: int) -> tuple[Graph, list[str]]:
        graph, at = Graph(hidden=np.float32, attended=np.float32), f"model.layers.{layer}"
        residual = self._config.get("residual_multiplier", 1)
        added = self._linear(graph, "attended", {f"{at}.self_attn.o_proj": residual})
        hidden = graph.op("Add", "hidden", added)
        normed = self._norm(graph, hidden, f"{at}.post_attention_layernorm")
        if f"{at}.mlp.up_proj.weight" in self._tensors:
            gate, up = (self._weight(f"{at}.mlp.{part}_proj") for part in ("gate", "up"))
            down = f"{at}.mlp.down_proj"
        else:
            gate, up = np.split(self._weight(f"{at}.shared_mlp.input_linear"), 2)
            down = f"{at}.shared_mlp.output_linear"
        gated, raised = (graph.linear(normed, weight, self._int8) for weight in (gate, up))
        gated = graph.op("QuickGelu", gated, alpha=1.0, domain="com.microsoft")  # which is SiLU
        added = self._linear(graph, graph.op("Mul", gated, raised), {down: residual})
        hidden = graph.op("Add", hidden, added)
        last = layer + 1 == self._depth
        return graph, [self._norm(graph, hidden, "model.norm") if last else hidden]

    def _head(self, start: int) -> tuple[Graph, list[str]]:
        """Some of its rows: building the whole of it takes more memory than all the layers."""
        graph, rows = Graph(state=np.float32), slice(start, start + _HEAD_ROWS)
        tied = "lm_head.weight" not in self._tensors
        weight = (self._embeddings if tied else self._stored("lm_head.weight"))[rows]
        scaled = weight.astype(np.float32) / self._config.get("logits_scaling", 1)
        return graph, [graph.linear("state", scaled, self._int8)]

    def _linear(self, graph: Graph, rows: str, scaled: dict[str, float]) -> str:
        """Several of the model's matrices side by side, each times a constant."""
        weight = np.concatenate([self._weight(name) * scale for name, scale in scaled.items()])
        result = graph.linear(rows, weight, self._int8)
        if f"{next(iter(scaled))}.bias" not in self._tensors:
            return result
        biases = [self._weight(name, "bias") * scale for name, scale in scaled.items()]
        return graph.op("Add", result, np.concatenate(biases))

    def _norm(self, graph: Graph, rows: str, name: str) -> str:
        return graph.norm(rows, self._weight(name), self._config.get("rms_norm_eps", 1e-6))

    def _weight(self, name: str, part: str = "weight") -> Floats:
        return np.asarray(self._stored(f"{name}.{part}"), np.float32)

    def _stored(self, name: str) -> Any:
        return _open(self._tensors[name]).get_tensor(name)


_FLOAT, _HALF = 1, 10  # ONNX's numbers for these types


def _open(path: Path) -> Any:
    """For each tensor anew: an open file keeps all that was read of it in memory."""
    return safe_open(path, "np")


def _rotations(length: int, size: int, theta: float) -> tuple[Floats, Floats]:
    angles = np.outer(np.arange(length), float(theta) ** (-np.arange(0, size, 2) / size))
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
