"""In the worker: finds each marked prompt's last token in a step, and copies its states."""

import logging
from typing import Any, NamedTuple

import torch

from persist3_vllm.marks import marked_layers

# vLLM configures only the loggers under its own name.
logger = logging.getLogger("vllm.persist3")


class _Wanted(NamedTuple):
    prompt_tokens: int
    layers: list[int]


class Capture:
    def __init__(self, depth: int) -> None:
        self._depth = depth
        # Kept until the request finishes: a preempted prompt is computed again.
        self._wanted: dict[str, _Wanted] = {}

    def read(self, step: Any, runner: Any) -> dict[str, torch.Tensor]:
        """[layers, width] by request id, for the prompts that the step just run completes.

        Never raises, which would stop the engine. A prompt left without states fails its request.
        """
        try:
            self._track(step)
            ending = self._prompts_ending(step)
            return self._copy(ending, step, runner) if ending else {}
        except Exception:
            logger.exception("The persist3 add-on could not read this step's hidden states")
            return {}

    def _track(self, step: Any) -> None:
        for request_id in step.finished_req_ids:
            self._wanted.pop(request_id, None)
        for new in step.scheduled_new_reqs:
            layers = marked_layers(new.sampling_params)
            if layers and new.prompt_token_ids is not None:
                self._wanted[new.req_id] = _Wanted(len(new.prompt_token_ids), layers)

    def _prompts_ending(self, step: Any) -> set[str]:
        """Tokens from the prefix cache or an earlier chunk count as computed.

        vLLM always runs a prompt's last token, even when all of the prompt is cached.
        """
        if not self._wanted:
            return set()
        cached = step.scheduled_cached_reqs
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        computed.update((new.req_id, new.num_computed_tokens) for new in step.scheduled_new_reqs)
        return {
            request_id
            for request_id, count in step.num_scheduled_tokens.items()
            if (wanted := self._wanted.get(request_id))
            and computed[request_id] + count == wanted.prompt_tokens
        }

    def _copy(self, ending: set[str], step: Any, runner: Any) -> dict[str, torch.Tensor]:
        state = runner.execute_model_state
        outputs = [*state.aux_hidden_states, state.hidden_states]
        if len(outputs) != self._depth + 1 or len({output.shape for output in outputs}) != 1:
            shapes = [tuple(output.shape) for output in outputs]
            raise ValueError(f"expected {self._depth + 1} outputs of one shape, got {shapes}")
        # Rows follow the runner's order, not the scheduler's. The V2 runner keeps it per step.
        batch = state.input_batch if hasattr(state, "input_batch") else runner.input_batch
        found, end = {}, 0
        for request_id in batch.req_ids:
            end += step.num_scheduled_tokens[request_id]
            if request_id in ending:
                rows = [outputs[layer][end - 1] for layer in self._wanted[request_id].layers]
                # This does not stall a GPU. The copy is queued ahead of sampling, so it is
                # complete by the time the sampled tokens, which it travels with, are on the host.
                found[request_id] = torch.stack(rows).to("cpu", non_blocking=True)
        return found


def attach(output: Any, states: dict[str, torch.Tensor]) -> Any:
    """Put states in the slot for a pooling result, which vLLM carries to the API process."""
    try:
        output.pooler_output = [states.get(request_id) for request_id in output.req_ids]
    except Exception:
        logger.exception("The persist3 add-on could not attach this step's hidden states")
    return output
