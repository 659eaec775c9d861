"""Builds small ONNX graphs, and runs them on ONNX Runtime."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from detector.states import Floats

Value = str | NDArray[Any]  # the name of an input or a result, or a constant
Function = Callable[..., list[Any]]
_GPU = "CUDAExecutionProvider"


def has_gpu() -> bool:
    return _GPU in onnxruntime.get_available_providers()


class Graph:
    def __init__(self, **inputs: type[np.generic]) -> None:
        self._inputs = inputs
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def op(self, kind: str, *values: Value, **attributes: Any) -> str:
        return self.ops(1, kind, *values, **attributes)[0]

    def ops(self, count: int, kind: str, *values: Value, **attributes: Any) -> list[str]:
        """An operator with several results."""
        names = [self._name(value) for value in values]
        results = [f"v{len(self._nodes)}_{n}" for n in range(count)]
        self._nodes.append(helper.make_node(kind, names, results, **attributes))
        return results

    def reshape(self, value: Value, *shape: int) -> str:
        return self.op("Reshape", value, np.array(shape))

    def split(self, value: Value, sizes: list[int], axis: int) -> list[str]:
        return self.ops(len(sizes), "Split", value, np.array(sizes), axis=axis)

    def norm(self, value: Value, weight: Floats, epsilon: float) -> str:
        return self.op("SimplifiedLayerNormalization", value, weight, axis=-1, epsilon=epsilon)

    def linear(self, rows: Value, weight: Floats, int8: bool) -> str:
        """`rows @ weight.T`. In int8 each row has its own scale, so no row affects another."""
        if not int8:
            return self.op("MatMul", rows, np.ascontiguousarray(weight.T))
        steps = np.maximum(np.abs(weight).max(axis=1), np.float32(1e-12)) / 127
        whole = np.ascontiguousarray(np.rint(weight / steps[:, None]).astype(np.int8).T)
        peak = self.op("ReduceMax", self.op("Abs", rows), np.array([1]))
        scale = self.op("Add", self.op("Div", peak, _float(127)), _float(1e-12))
        middle = np.array(128, np.uint8)
        rounded = self.op("QuantizeLinear", self.op("Div", rows, scale), _float(1), middle)
        operands = (rounded, whole, _float(1), steps, middle, np.zeros(len(steps), np.int8))
        return self.op(
            "Mul", self.op("MatMulIntegerToFloat", *operands, domain="com.microsoft"), scale
        )

    def compile(self, results: list[str], threads: int, careful: bool = False) -> Function:
        """The function takes the inputs in their order. `careful` picks slower int8 kernels."""
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(t)), None)
            for name, t in self._inputs.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in results]
        graph = helper.make_graph(self._nodes, "graph", inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        providers = [_GPU] * has_gpu() + ["CPUExecutionProvider"]
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), _options(threads, careful), providers
        )
        session._model_bytes = None  # a second copy of the weights, kept only to change providers
        names = list(self._inputs)
        return lambda *values: list(session.run(results, dict(zip(names, values, strict=True))))

    def _name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        name = f"c{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(value, name))
        return name


@cache
def int8_overflows() -> bool:
    """Whether the fastest int8 kernel is wrong here, as it is on x86 without VNNI instructions."""
    graph, ones = Graph(rows=np.float32), np.ones((64, 64), np.float32)
    (product,) = graph.compile([graph.linear("rows", ones, int8=True)], 1)(ones)
    return not np.allclose(product, len(ones), rtol=1e-3)


def _float(value: float) -> NDArray[np.float32]:
    return np.array(value, np.float32)


@cache
def _set_up() -> None:
    onnxruntime.disable_telemetry_events()
    if has_gpu():
        onnxruntime.preload_dlls()  # finds the CUDA libraries that pip installed
    kind, default = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
    memory = onnxruntime.OrtMemoryInfo("Cpu", kind, 0, default)
    onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({}))


def _options(threads: int, careful: bool) -> Any:
    _set_up()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Every layer is a session, so each one's arena and spinning threads would add up.
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.x64quantprecision", str(int(careful)))
    return options
