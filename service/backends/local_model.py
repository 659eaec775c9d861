"""A transformers model in this process. Every method blocks, so call it off the event loop."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import jinja2
import numpy as np
import orjson
import torch
import transformers
from tokenizers.decoders import DecodeStream

from detector.states import States
from guards.conversation import Conversation, Message, ToolCall
from service.dialects.base import Sampling
from service.errors import BadRequestError, SetupError

BATCH_TOKENS = 2048
# Refuses a hopeless prompt without tokenising it. Even runs of spaces stay well under this.
MOST_CHARACTERS_PER_TOKEN = 32
_BFLOAT16 = ("avx512_bf16", "amx_bf16")


class LocalModel:
    def __init__(self, name: str) -> None:
        if "OMP_NUM_THREADS" not in os.environ:
            # Threads that fight the event loop for a core are far slower than one thread fewer.
            torch.set_num_threads(max(1, min(torch.get_num_threads(), (os.cpu_count() or 1) - 1)))
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        # A processor without bfloat16 instructions emulates them, which is slower than float32.
        native = self.device == "cuda" or any(map(torch.cpu.get_capabilities().get, _BFLOAT16))
        dtype = torch.bfloat16 if native else torch.float32
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot load the model {name}: {error}") from error
        if not self.tokenizer.chat_template:
            raise SetupError(f"The model {name} has no chat template. Choose an instruct model.")
        self.model = model.to(self.device).eval()
        config = model.config.get_text_config()
        self.depth: int = config.num_hidden_layers
        self.width: int = config.hidden_size
        self.context: int = config.max_position_embeddings
        stops = model.generation_config.eos_token_id
        self.stop_tokens = set(stops if isinstance(stops, list) else [stops])
        self._shows_tools = self._template_shows_tools()

    def encode(self, conversation: Conversation) -> list[int]:
        text = self._render(conversation)
        tokens: list[int] = []
        if len(text) <= MOST_CHARACTERS_PER_TOKEN * self.context:
            raw = conversation.shape == "completion"
            tokens = self.tokenizer(text, add_special_tokens=raw)["input_ids"]
            if not tokens:
                raise BadRequestError("The prompt is empty.")
        if not 0 < len(tokens) < self.context:
            raise BadRequestError(
                f"The prompt is longer than the {self.context} tokens that the model can read.",
                "context_length_exceeded",
            )
        return tokens

    def read(self, prompts: Sequence[list[int]], layers: Sequence[int]) -> States:
        bits = np.empty((len(prompts), len(layers), self.width), np.uint16)
        for batch in _batches(prompts):
            # The template's preamble is most of a short prompt, so a batch reads it once.
            shared = _shared_start([prompts[index] for index in batch])
            past = self.extend(shared).cache if shared else None
            if past is not None:
                past.batch_repeat_interleave(len(batch))
            rests = [prompts[index][len(shared) :] for index in batch]
            lengths = [len(rest) for rest in rests]
            # Attention is causal, so padding on the right changes nothing and needs no mask.
            padded = [rest + [0] * (max(lengths) - len(rest)) for rest in rests]
            with torch.inference_mode():
                output = self.model.base_model(
                    torch.tensor(padded, device=self.device),
                    cache=past,
                    use_cache=past is not None,
                    output_hidden_states=True,
                )
            bits[batch] = _last_states(output.hidden_states, layers, lengths)
        return States(tuple(layers), bits)

    def extend(self, tokens: list[int], before: Any = None) -> Any:
        """The model's output after these further tokens. Uses the output `before` up."""
        with torch.inference_mode():
            return self.model(
                torch.tensor([tokens], device=self.device),
                cache=None if before is None else before.cache,
                use_cache=True,
                logits_to_keep=1,
                output_hidden_states=True,
            )

    def last_states(self, output: Any, layers: Sequence[int]) -> States:
        length = output.hidden_states[0].shape[1]
        return States(tuple(layers), _last_states(output.hidden_states, layers, [length]))

    def next_token(self, output: Any, sampling: Sampling, random: np.random.Generator) -> int:
        logits = output.logits[0, -1].double().cpu().numpy()
        if sampling.temperature < 1e-5:
            return int(logits.argmax())
        weights = np.exp((logits - logits.max()) / sampling.temperature)
        order = np.argsort(-weights) if sampling.top_p < 1 else np.arange(len(weights))
        total = np.cumsum(weights[order])
        last = min(int(np.searchsorted(total, sampling.top_p * total[-1])), len(total) - 1)
        return int(order[np.searchsorted(total, random.random() * total[last])])

    def decoder(self) -> Callable[[int], str]:
        """Turns tokens into text one by one, and waits for the rest of a split character."""
        stream = DecodeStream(skip_special_tokens=True)
        return lambda token: stream.step(self.tokenizer.backend_tokenizer, token) or ""

    def _render(self, conversation: Conversation) -> str:
        if conversation.shape == "completion":
            return conversation.messages[0].text
        try:
            return self._apply_template(_spell_out(conversation, tools=not self._shows_tools))
        except (jinja2.TemplateError, ValueError, TypeError) as error:
            # The template's own message may quote the prompt.
            raise BadRequestError(
                "The model's chat template cannot express this conversation. "
                "Check the order of its roles."
            ) from error

    def _apply_template(self, conversation: Conversation) -> str:
        chat = conversation.as_chat()
        for message in chat["messages"]:
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = _as_object(call["function"]["arguments"])
        prefill = conversation.shape == "prefill"
        text: str = self.tokenizer.apply_chat_template(
            chat["messages"],
            tools=chat.get("tools"),
            add_generation_prompt=not prefill,
            continue_final_message=prefill,
            tokenize=False,
        )
        return text

    def _template_shows_tools(self) -> bool:
        function = {"name": "f", "description": "MARK-TOOL", "parameters": {"properties": {}}}
        messages = (
            Message("user", "Hello"),
            Message("assistant", "", (ToolCall("f", '{"a": "MARK-CALL"}', "call00001"),)),
            Message("tool", "MARK-RESULT", call_id="call00001"),
        )
        tools = orjson.dumps([{"type": "function", "function": function}]).decode()
        try:
            return self._apply_template(Conversation(messages, tools)).count("MARK-") >= 3
        except (jinja2.TemplateError, ValueError, TypeError):
            return False


def _as_object(arguments: str) -> dict[str, Any]:
    """Templates expect one. A custom tool takes free text, and a model can write broken JSON."""
    with suppress(orjson.JSONDecodeError):
        if isinstance(parsed := orjson.loads(arguments or "{}"), dict):
            return parsed
    return {"input": arguments}


def _spell_out(conversation: Conversation, tools: bool) -> Conversation:
    """Put what a template would drop into plain text: another server's model will read it."""
    messages = [
        Message(message.role, message.whole_text())
        if tools
        else dataclasses.replace(
            message, text="\n".join(filter(None, (message.reasoning, message.text))), reasoning=""
        )
        for message in conversation.messages
    ]
    notes = [*conversation.extras, *([conversation.tools] if tools and conversation.tools else [])]
    if notes:
        first = [messages.pop(0).text] if messages and messages[0].role == "system" else []
        messages.insert(0, Message("system", "\n\n".join(first + notes)))
    return Conversation(tuple(messages), "" if tools else conversation.tools, conversation.shape)


def _batches(prompts: Sequence[list[int]]) -> Iterator[list[int]]:
    """Indices of prompts of like length, so that little of a batch is padding."""
    batch: list[int] = []
    for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index])):
        if batch and (len(batch) + 1) * len(prompts[index]) > BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def _shared_start(prompts: list[list[int]]) -> list[int]:
    """The tokens that all begin with, if reading them once saves more than an extra pass costs."""
    first, last = min(prompts), max(prompts)
    limit = min(map(len, prompts)) - 1
    length = next((i for i in range(limit) if first[i] != last[i]), limit)
    return first[:length] if length * (len(prompts) - 1) > 128 else []


def _last_states(hidden: Sequence[Any], layers: Sequence[int], lengths: list[int]) -> Any:
    rows, ends = torch.arange(len(lengths)), torch.tensor(lengths) - 1
    picked = torch.stack([hidden[layer][rows, ends] for layer in layers], dim=1)
    return picked.to(torch.bfloat16).view(torch.int16).cpu().numpy().view(np.uint16)
