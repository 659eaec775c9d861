"""What the add-on can run on. Anything else stops vLLM at start."""

import re
from collections.abc import Mapping
from typing import Any

OLDEST_VLLM, NEWEST_VLLM = (0, 32), (0, 36)
SECRET_VARIABLE = "PERSIST3_WORKER_SECRET"
MIN_SECRET_LENGTH = 16


class Unsupported(RuntimeError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The persist3 add-on cannot start: {reason}")


def check_version(version: str) -> None:
    found = re.match(r"(\d+)\.(\d+)", version)
    if not found or not OLDEST_VLLM <= (int(found[1]), int(found[2])) <= NEWEST_VLLM:
        oldest, newest = (f"{major}.{minor}" for major, minor in (OLDEST_VLLM, NEWEST_VLLM))
        raise Unsupported(
            f"it supports vLLM {oldest} to {newest}, and this is {version}. "
            "Install one of those, or use persist3's pooling back end."
        )


def read_secret(environ: Mapping[str, str]) -> bytes:
    # A secret mounted from a file often ends in a newline, which no header can carry.
    secret = environ.get(SECRET_VARIABLE, "").strip()
    if len(secret) < MIN_SECRET_LENGTH:
        raise Unsupported(
            f"set {SECRET_VARIABLE} to at least {MIN_SECRET_LENGTH} characters "
            "(`openssl rand -hex 32`), and give the proxy the same value."
        )
    return secret.encode()


def check_config(config: Any) -> None:
    """Refuse the modes in which one worker does not hold each token's states in a known row."""
    model, parallel = config.model_config, config.parallel_config
    in_use = {
        "a model that does not generate (--runner)": model.runner_type != "generate",
        "an encoder-decoder model": model.is_encoder_decoder,
        "a diffusion model": model.is_diffusion,
        "adaptive verification, which moves drafts between requests on the GPU "
        "(enable_adaptive_verification)": getattr(
            config.speculative_config, "enable_adaptive_verification", False
        ),
        "later layers that skip prompt tokens (--kv-sharing-fast-prefill)": (
            config.cache_config.kv_sharing_fast_prefill
        ),
        "pipeline parallelism (--pipeline-parallel-size)": parallel.pipeline_parallel_size > 1,
        "prefill context parallelism (--prefill-context-parallel-size)": (
            parallel.prefill_context_parallel_size > 1
        ),
        "micro-batching (--enable-dbo, --ubatch-size)": parallel.use_ubatching,
        "expert, tensor and data parallelism all at once (--enable-expert-parallel)": (
            parallel.use_sequence_parallel_moe
        ),
    }
    if refused := [mode for mode, used in in_use.items() if used]:
        raise Unsupported(
            f"it does not support {' or '.join(refused)}. "
            "Start vLLM without that, or use persist3's pooling back end."
        )
