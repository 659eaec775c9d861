"""The embedded model, loaded: its reader, and whole prompts for the replies that it writes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from detector.states import Floats
from guards.conversation import Conversation
from service.backends.embedded import onnx_engine
from service.backends.embedded.chunks import Chunker
from service.backends.embedded.engine import Engine, Memory, Output, Step
from service.backends.embedded.files import ModelFiles
from service.backends.embedded.reader import Reader
from service.backends.embedded.scheduler import BATCH_TOKENS, Scheduler, cost_of, share_cores
from service.backends.embedded.template import Template
from service.errors import BadRequestError, SetupError

# Heads find harm best a little past the middle, so the reader never runs the rest.
READ_DEPTH = 4 / 7
_LAYERS_READ = 8
# Refuses a hopeless prompt without tokenising it. Even runs of spaces stay well under this.
_MOST_CHARACTERS_PER_TOKEN = 32


class Prefix(NamedTuple):
    """Tokens that have been read with all that came before them."""

    context: Memory
    states: Floats  # of the last one: [layers, width]


class EmbeddedModel:
    def __init__(self, name: str, cache_bytes: int) -> None:
        """Slow: call it in a thread."""
        files = ModelFiles.find(name)
        self.depth = files.size("num_hidden_layers")
        self.width = files.size("hidden_size")
        self.context = files.size("max_position_embeddings")
        self.template = Template(files)
        chunker = Chunker(self.template)
        workers, threads = share_cores()
        self.engine, self.exact_engine = _engines(files, threads)
        deepest = math.ceil(READ_DEPTH * self.depth)
        parts = range(1, _LAYERS_READ + 1)
        self.layers = tuple(sorted({math.ceil(n * deepest / _LAYERS_READ) for n in parts}))
        stops = (files.config | files.json("generation_config.json")).get("eos_token_id")
        self.stop_tokens = set(stops if isinstance(stops, list) else [stops])
        self.scheduler = Scheduler(workers)
        self.reader = Reader(self.engine, chunker, self.scheduler, cache_bytes)

    def encode(self, conversation: Conversation) -> list[int]:
        """The whole prompt, which has to fit the model's context. Slow for a long one."""
        text, tokens = self.template.render(conversation), []
        if len(text) <= _MOST_CHARACTERS_PER_TOKEN * self.context:
            tokens = self.template.markup(text, special=conversation.shape == "completion")
            if not tokens:
                raise BadRequestError("The prompt is empty.")
        if not 0 < len(tokens) < self.context:
            raise BadRequestError(
                f"The prompt is longer than the {self.context} tokens that the model can read.",
                "context_length_exceeded",
            )
        return tokens

    async def extend(
        self, engine: Engine, layers: tuple[int, ...], before: Prefix | None, tokens: Sequence[int]
    ) -> Prefix:
        context = before.context if before else None

        def joined(output: Output) -> Prefix:
            parts = [output.memory] if context is None else [context, output.memory]
            return Prefix(np.concatenate(parts, axis=-2), output.states[-1])

        for start in range(0, len(tokens), BATCH_TOKENS):
            step = Step(tokens[start : start + BATCH_TOKENS], context)
            left = cost_of(len(tokens) - start)
            prefix = await self.scheduler.run(engine, layers, step, left, joined)
            context = prefix.context
        return prefix


def _engines(files: ModelFiles, threads: int) -> tuple[Engine, Engine]:
    """One for speed, and one that rounds nothing. Neither loads a layer until it is used."""
    if onnx_engine.supports(files.config):
        fast = onnx_engine.OnnxEngine(files, threads)
        return fast, fast.unrounded()
    try:
        from service.backends.embedded.torch_engine import TorchEngine
    except ImportError as error:
        raise SetupError(
            f"A model like {files.name} needs {error.name}. In the checkout, run: "
            'pip install ".[local]"'
        ) from error
    engine = TorchEngine(files)
    return engine, engine
