"""The vLLM add-on of persist3: scores for every token, on the same response, ahead of the reply.

    vllm serve MODEL --worker-cls persist3_vllm.Worker --middleware persist3_vllm.Middleware

The middleware marks a request's prompts (`exchange`). In the worker, hooks copy states out of the
model (`taps`), heads score them (`capture`), and the scores of cached tokens are kept (`table`).
Results are attached to generated tokens (`reports`), so they travel on vLLM's own channels. The
middleware takes them off again and frames them (`wire`, `response`).
"""

import os

__version__ = "0.2.0"


def __getattr__(name: str) -> type:
    """Check before importing, so that a wrong vLLM gives a clear message and no ImportError."""
    if name not in ("Worker", "Middleware"):
        raise AttributeError(name)
    import vllm

    from persist3_vllm import support

    support.check_version(vllm.__version__)
    if name == "Worker":
        from persist3_vllm.worker import Worker

        return Worker
    support.read_secret(os.environ)
    from persist3_vllm.middleware import Middleware

    return Middleware
