"""The top-level fields that mean the same in every dialect."""

import re

from service.dialects.base import MAX_CHOICES, Sampling
from service.dialects.json_body import Json, field, unknown_keys
from service.dialects.prompt import Prompt
from service.errors import BadRequestError

_REPLACES = "it replaces the prompt that was checked"
_REFUSED = {
    "kv_transfer_params": _REPLACES,
    "ec_transfer_params": _REPLACES,
    "prompt_embeds": _REPLACES,
    "prompt_token_ids": _REPLACES,
    "input_ids": _REPLACES,
    "input_embeds": _REPLACES,
    "previous_input_messages": _REPLACES,
    "chat_template": _REPLACES,
    "truncate_prompt_tokens": "it cuts the prompt that was checked",
    "vllm_xargs": "it gives orders to the server's add-ons",
    "use_beam_search": "beam search yields no hidden states to check",
    "background": "the reply would be written where it cannot be checked or stopped",
}
# Text for the model, or a grammar that puts words in its mouth.
_SHOWN = frozenset(
    (
        "documents",
        "mm_processor_kwargs",
        "prediction",
        "structured_outputs",
        "guided_json",
        "guided_regex",
        "guided_choice",
        "guided_grammar",
        "grammar",
    )
)
# Not variables of a template: arguments of the code that renders it, and its special tokens.
_RENDERING = re.compile(
    "messages|conversation|tools|chat_template|add_generation_prompt|continue_final_message"
    "|tokenize|tokenizer_kwargs|truncation|max_length|padding|(bos|eos|pad|unk|sep|cls|mask)_token"
)
_COMMON = frozenset(
    ("model", "stream", "user", "safety_identifier", "metadata", "chat_template_kwargs")
).union(_REFUSED, _SHOWN)


def known_fields(*own: str) -> frozenset[str]:
    return _COMMON.union(own)


def read_common(body: Json, known: frozenset[str], prompt: Prompt) -> None:
    unknown_keys(body, known)
    for key, value in body.items():
        if key in _SHOWN:
            prompt.extra(value)
        elif key in _REFUSED and not _is_absent(key, value):
            raise unsupported(key, _REFUSED[key])
    for key, value in field(body, "chat_template_kwargs", dict).items():
        if _RENDERING.fullmatch(key):
            raise unsupported(f"chat_template_kwargs.{key}", "it reshapes the prompt")
        prompt.extra(value)


def _is_absent(key: str, value: object) -> bool:
    # vLLM reads `false` as the number 0, and would cut the whole prompt.
    return (
        value is None or value in ({}, []) or (value is False and key != "truncate_prompt_tokens")
    )


def unsupported(key: str, why: str) -> BadRequestError:
    return BadRequestError(f"`{key}` is not allowed here: {why}.", "unsupported_parameter")


def read_sampling(
    body: Json, length_keys: tuple[str, ...], stop_key: str = "stop", several: bool = False
) -> Sampling:
    length_key = next((key for key in length_keys if body.get(key) is not None), None)
    stop = body.get(stop_key) or []
    stop = [stop] if type(stop) is str else stop
    if type(stop) is not list or not all(type(text) is str for text in stop):
        raise BadRequestError(f"`{stop_key}` must be a string or a list of strings.")
    return Sampling(
        max_tokens=_count(body, length_key, 2**63) if length_key else None,
        temperature=_share(body, "temperature", 2),
        top_p=_share(body, "top_p", 1),
        seed=None if body.get("seed") is None else field(body, "seed", int),
        stop=tuple(filter(None, stop)),
        choices=_count(body, "n", MAX_CHOICES) if several and body.get("n") is not None else 1,
    )


def _count(body: Json, key: str, most: int) -> int:
    count = field(body, key, int)
    if not 1 <= count <= most:
        raise BadRequestError(
            f"`{key}` must be {'at least 1' if count < 1 else f'at most {most}'}."
        )
    return count


def _share(body: Json, key: str, most: int) -> float:
    value = body.get(key)
    if value is None:
        return 1.0
    if type(value) not in (int, float) or not 0 <= value <= most:
        raise BadRequestError(f"`{key}` must be a number from 0 to {most}.")
    return float(value)
