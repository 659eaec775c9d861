"""vLLM's worker for this platform, with the taps."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.outputs import AsyncModelRunnerOutput

from persist3_vllm import __version__
from persist3_vllm.capture import Capture, Step
from persist3_vllm.heads import Heads
from persist3_vllm.support import Unsupported, check_config
from persist3_vllm.table import Table, table_for
from persist3_vllm.taps import Taps

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as PlatformWorker
elif current_platform.is_cuda_alike():
    from vllm.v1.worker.gpu_worker import Worker as PlatformWorker
else:
    raise Unsupported(f"it runs on CUDA, ROCm and CPUs, not on {current_platform.device_name}.")

# vLLM configures only the loggers under its own name.
logger = logging.getLogger("vllm.persist3")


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
        self._step: Step | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """The buffers are made here, so that vLLM's memory profile counts them."""
        super().load_model(*args, **kwargs)
        model, limits = self.model_config, self.scheduler_config
        self._taps = Taps(
            model.get_total_num_hidden_layers(),
            model.get_hidden_size(),
            limits.max_num_batched_tokens,
            limits.max_num_seqs,
            model.dtype,
            self.device,
        )
        sharded = self.parallel_config.tensor_parallel_size > 1
        self._taps.install(self.model_runner.get_model(), sharded)
        self._heads = Heads(model.get_hidden_size(), self.device)

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        super().initialize_from_config(kv_cache_config)
        table = table_for(kv_cache_config, self.vllm_config)
        self._no_table = "" if isinstance(table, Table) else table
        self._capture = Capture(self._taps, self._heads, None if isinstance(table, str) else table)
        # The one point at which a runner has put its rows in order and not yet run the model.
        runner = self.model_runner
        name = "prepare_inputs" if hasattr(runner, "prepare_inputs") else "_prepare_inputs"
        setattr(runner, name, self._planning(getattr(runner, name)))

    def persist3_describe(self) -> dict[str, Any]:
        return {"recomputes": self._no_table, "buffer_bytes": self._taps.nbytes}

    def persist3_add_heads(self, name: str, weights: bytes) -> None:
        self._heads.add(name, bytes(weights))

    def execute_model(self, scheduler_output: Any) -> Any:
        self._step = None
        with self._contained():
            self._capture.follow(scheduler_output)
        output = super().execute_model(scheduler_output)
        step, self._step = self._step, None
        if step:
            with self._contained(), torch.inference_mode():
                self._capture.read(step, self.model_runner.execute_model_state.hidden_states)
                self._step = step
        return output

    def sample_tokens(self, grammar_output: Any) -> Any:
        step, self._step = self._step, None
        output = super().sample_tokens(grammar_output)
        if not (step and (step.spans or step.copies or step.after_fault)):
            return output
        if isinstance(output, AsyncModelRunnerOutput):
            return _Later(output, lambda ready: self._attach(ready, step))
        return self._attach(output, step)

    def _planning(self, prepare: Callable[..., Any]) -> Callable[..., Any]:
        def prepare_and_plan(scheduled: Any, *args: Any, **kwargs: Any) -> Any:
            prepared = prepare(scheduled, *args, **kwargs)
            with self._contained(), torch.inference_mode():
                batch = prepared if hasattr(prepared, "req_ids") else self.model_runner.input_batch
                self._step = self._capture.plan(scheduled, batch.req_ids)
            return prepared

        return prepare_and_plan

    def _attach(self, output: Any, step: Step) -> Any:
        """In the slot for a pooling result, which vLLM carries to the API process."""
        with self._contained():
            counts = map(len, output.sampled_token_ids)
            reports = self._capture.settle(step, dict(zip(output.req_ids, counts, strict=False)))
            if reports:
                own = map(reports.get, output.req_ids)
                output.pooler_output = [report and report.pack() for report in own]
        return output

    @contextmanager
    def _contained(self) -> Iterator[None]:
        """An exception would stop the engine. A request that is left without scores fails."""
        try:
            yield
        except Exception:
            logger.exception("The persist3 add-on could not read this step")
            self._capture.forget()


class _Later(AsyncModelRunnerOutput):  # type: ignore[misc]
    def __init__(self, output: Any, finish: Callable[[Any], Any]) -> None:
        self._output, self._finish = output, finish

    def get_output(self) -> Any:
        return self._finish(self._output.get_output())

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()
