"""Per-token surprise for the odd-input guard: from a model in this process, or from vLLM."""

import numpy as np

from detector.states import Floats
from guards.base import GuardError
from guards.loading import Endpoint
from guards.text.pretrained import Pretrained

STEP = 448  # tokens scored in one pass, which bounds the memory for their logits
CONTEXT = 64  # earlier tokens that a pass reads again


class LocalSurprise:
    def __init__(self, model: str) -> None:
        """Slow: call it in a thread."""
        self.pretrained = Pretrained(model, "AutoModelForCausalLM")

    async def surprise(self, text: str) -> Floats:
        tokens = (await self.pretrained.run(self.pretrained.tokenizer, text))["input_ids"]
        values: list[float] = []
        for start in range(1, len(tokens), STEP):
            first = max(0, start - CONTEXT)
            scored = await self.pretrained.run(self._score, tokens[first : start + STEP])
            values += scored[start - first - 1 :]
        return np.array(values, np.float32)

    def _score(self, tokens: list[int]) -> list[float]:
        logits = self.pretrained.logits(tokens[:-1])
        values: list[float] = (
            logits.logsumexp(1) - logits[range(len(logits)), tokens[1:]]
        ).tolist()
        return values


class VllmSurprise:
    """A request for prompt log-probabilities is a whole prefill: vLLM reads no cached prefix."""

    def __init__(self, endpoint: Endpoint, model: str) -> None:
        self._endpoint = endpoint
        self._model = model

    async def surprise(self, text: str) -> Floats:
        # With 0, each place lists the prompt's own token and no other.
        body = {"model": self._model, "prompt": text, "max_tokens": 1, "prompt_logprobs": 0}
        answer = await self._endpoint.post("/v1/completions", body)
        try:
            places = answer["choices"][0]["prompt_logprobs"][1:]
            values = [-entry["logprob"] for (entry,) in (place.values() for place in places)]
            return np.array(values, np.float32)
        except LookupError, TypeError, ValueError, AttributeError:
            raise GuardError("the answer has no prompt log-probabilities; is it vLLM?") from None
