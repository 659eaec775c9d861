"""The vLLM add-on of persist3: a prompt's hidden states, on the same response, ahead of the reply.

    vllm serve MODEL --worker-cls persist3_vllm.Worker --middleware persist3_vllm.Middleware

The middleware marks a request's prompts (`exchange`). The worker copies the states of each marked
prompt's last token (`capture`) and attaches them to its first generated token, so they travel on
vLLM's own channels. The middleware takes them off again and frames them (`wire`).
"""

import os

__version__ = "0.1.0"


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
