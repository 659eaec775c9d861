"""Runs any other causal model, under transformers. It is several times slower on a CPU."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from detector.states import Floats
from service.backends.embedded.engine import Output, Step
from service.backends.embedded.files import ModelFiles
from service.errors import SetupError


class TorchEngine:
    """Caches differ between architectures, so its memory is the tokens, which it reads again."""

    def __init__(self, files: ModelFiles) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        dtype = torch.bfloat16 if self._device == "cuda" else torch.float32
        try:
            model = transformers.AutoModelForCausalLM.from_pretrained(files.folder, dtype=dtype)
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot load the model {files.name}: {error}") from error
        self._model = model.to(self._device).eval().requires_grad_(False)
        self._lock = threading.Lock()
        self._latest: tuple[list[int], Any] = [], None

    def forward(
        self,
        steps: Sequence[Step],
        layers: Sequence[int],
        between: Callable[[], None] = lambda: None,
    ) -> list[Output]:
        with self._lock:
            return [self._step(step, layers) for step in steps]

    def logits(self, state: Floats) -> Floats:
        head = self._model.get_output_embeddings()
        logits: Floats = head(torch.tensor(state).to(head.weight)).float().cpu().numpy()
        return logits

    def _step(self, step: Step, layers: Sequence[int]) -> Output:
        earlier = [] if step.context is None else step.context[:, 0].tolist()
        known, cache = self._latest
        writing = len(step.tokens) == 1 and known == earlier  # a reply goes on token by token
        tokens = [*earlier, *step.tokens]
        self._latest = [], None
        output = self._model.base_model(
            torch.tensor([tokens[-1:] if writing else tokens], device=self._device),
            cache=cache if writing else None,
            use_cache=True,
            output_hidden_states=True,
        )
        self._latest = tokens, output.cache
        states = [output.hidden_states[layer][0, -len(step.tokens) :] for layer in layers]
        return Output(torch.stack(states, 1).float().cpu().numpy(), np.array(step.tokens)[:, None])
