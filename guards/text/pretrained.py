"""Loading a Hugging Face model for a guard, and running it off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any


class LoadError(Exception):
    """A model cannot be loaded until the operator acts. The message says how."""


class Pretrained:
    """One thread runs the model, so callers take turns, step by step."""

    def __init__(self, name: str, head: str, device: str = "cpu") -> None:
        """Slow: call it in a thread. `head` is the name of an auto class of transformers."""
        try:
            import torch
            import transformers
        except ImportError as error:
            raise LoadError(
                f'{name} needs torch. In the checkout, run: pip install ".[local]"'
            ) from error
        try:
            # A caller who types a special token must get the text, not the token.
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, split_special_tokens=True
            )
            model, report = getattr(transformers, head).from_pretrained(
                name, dtype=torch.float32, output_loading_info=True
            )
            self.model = model.to(device).eval().requires_grad_(False)
        except (OSError, ValueError, RuntimeError, AssertionError) as error:
            raise LoadError(
                f"Cannot load {name}. If it is gated, as Meta's models are, accept its licence at "
                f"https://huggingface.co/{name} and set HF_TOKEN; or name a folder that holds it. "
                f"The cause: {error}"
            ) from error
        if report["missing_keys"]:
            raise LoadError(f"{name} has no trained weights for {head}: it would answer at random.")
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="guard")

    async def run[T](self, step: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, step, *arguments)

    def logits(self, tokens: list[int]) -> Any:
        import torch

        return self.model(torch.tensor([tokens], device=self.model.device)).logits[0]

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
