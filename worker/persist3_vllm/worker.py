"""vLLM's worker for this platform, with a tap on every layer."""

from typing import Any

import torch
from vllm import envs
from vllm.model_executor.models.interfaces import EagleModelMixin, supports_eagle3
from vllm.platforms import current_platform
from vllm.v1.outputs import AsyncModelRunnerOutput

from persist3_vllm import __version__
from persist3_vllm.capture import Capture, attach
from persist3_vllm.support import Unsupported, check_config

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as PlatformWorker
elif current_platform.is_cuda_alike():
    from vllm.v1.worker.gpu_worker import Worker as PlatformWorker
else:
    raise Unsupported(f"it runs on CUDA, ROCm and CPUs, not on {current_platform.device_name}.")

_vllm_tap = EagleModelMixin._maybe_add_hidden_state


def _copying_tap(model: Any, found: Any, layer: int, hidden: Any, residual: Any) -> Any:
    """Before 0.35, vLLM's tap keeps the embeddings' own tensor, which later layers overwrite."""
    return _vllm_tap(model, found, layer, hidden.clone() if residual is None else hidden, residual)


class Worker(PlatformWorker):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        check_config(vllm_config)
        if envs.VLLM_USE_RUST_FRONTEND:
            raise Unsupported(
                "the Rust front end runs no middleware. Unset VLLM_USE_RUST_FRONTEND."
            )
        # The taps change the compiled graph. This keeps it apart, in vLLM's compile cache, from
        # the graph of the same model served without the add-on.
        vllm_config.additional_config["persist3"] = __version__
        super().__init__(vllm_config, *args, **kwargs)
        self._depth = vllm_config.model_config.get_total_num_hidden_layers()
        self._capture = Capture(self._depth)
        self._step_states: dict[str, torch.Tensor] = {}

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        if not hasattr(self.model_runner, "use_aux_hidden_state_outputs"):
            raise Unsupported(f"vLLM's {type(self.model_runner).__name__} returns no layers.")
        super().load_model(*args, **kwargs)
        # The taps are the ones that vLLM has for EAGLE-3, so they survive compilation and CUDA
        # graphs, and its memory profile counts them. Tap k is the input of block k + 1.
        model = self.model_runner.get_model()
        if not supports_eagle3(model):
            raise Unsupported(
                f"vLLM's {type(model).__name__} does not expose its layers (it lacks "
                "SupportsEagle3). Use persist3's pooling back end for this model."
            )
        EagleModelMixin._maybe_add_hidden_state = _copying_tap
        model.set_aux_hidden_state_layers(tuple(range(self._depth)))
        self.model_runner.use_aux_hidden_state_outputs = True

    def execute_model(self, scheduler_output: Any) -> Any:
        output = super().execute_model(scheduler_output)
        self._step_states = self._capture.read(scheduler_output, self.model_runner)
        return output

    def sample_tokens(self, grammar_output: Any) -> Any:
        states, self._step_states = self._step_states, {}
        output = super().sample_tokens(grammar_output)
        if not states:
            return output
        if isinstance(output, AsyncModelRunnerOutput):
            return _OutputWithStates(output, states)
        return attach(output, states)


class _OutputWithStates(AsyncModelRunnerOutput):  # type: ignore[misc]
    def __init__(self, output: Any, states: dict[str, torch.Tensor]) -> None:
        self._output, self._states = output, states

    def get_output(self) -> Any:
        return attach(self._output.get_output(), self._states)

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()
