"""What the middleware asks of vLLM's engine at start."""

import uuid
from typing import Any

from persist3_vllm import __version__, wire
from persist3_vllm.exchange import Exchanges
from persist3_vllm.support import Unsupported


def describe(engine: Any) -> dict[str, Any]:
    import vllm

    model = engine.model_config
    return {
        "format": wire.FORMAT,
        "addon_version": __version__,
        "vllm_version": vllm.__version__,
        "model": model.model,
        "depth": model.get_total_num_hidden_layers(),
        "width": model.get_hidden_size(),
        "dtype": wire.dtype_name(model.dtype),
    }


async def prove_states(engine: Any, exchanges: Exchanges, depth: int, width: int) -> None:
    """Run one prompt, so that a set-up that yields no states never starts to serve."""
    from vllm import SamplingParams

    prompt = {"type": "token", "prompt_token_ids": [1, 2, 3]}
    params = SamplingParams(max_tokens=1, temperature=0, detokenize=False)
    with exchanges.open(list(range(depth + 1))) as exchange:
        async for _ in engine.generate(prompt, params, f"persist3-{uuid.uuid4().hex}"):
            pass
    if not exchange.complete or exchange.states().shape != (1, depth + 1, width):
        raise Unsupported(
            "a trial prompt gave no usable hidden states. Start vLLM with "
            "`--worker-cls persist3_vllm.Worker`. If you did, this model is not supported "
            "(the worker logged why): use persist3's pooling back end."
        )
