"""OpenAI completions: raw prompts, with no chat template."""

from dataclasses import replace
from functools import partial
from typing import Any

from guards.conversation import Conversation
from service.dialects.base import Dialect
from service.dialects.chat import read_response_format
from service.dialects.choices import (
    ChoicesEnding,
    ChoicesReader,
    ChoicesWriter,
    choices_stream_error,
)
from service.dialects.fields import known_fields, read_common, read_sampling
from service.dialects.json_body import Json, field
from service.dialects.prompt import SUFFIX, TOKEN_IDS, Prompt
from service.dialects.writing import openai_error
from service.errors import BadRequestError

_FIELDS = known_fields("prompt", "suffix", "response_format")


def read(body: Json, prompt: Prompt) -> tuple[Conversation, ...]:
    read_common(body, _FIELDS, prompt)
    read_response_format(body, prompt)
    # Even an empty suffix makes a server wrap the prompt for filling in the middle.
    if body.get("suffix") is not None:
        prompt.cannot_read(SUFFIX)
        prompt.extra(field(body, "suffix", str))
    given = body.get("prompt")
    prompts: list[Any] = given if type(given) is list and not _is_tokens(given) else [given]
    if len(prompts) > prompt.limits.prompts:
        raise BadRequestError(
            f"The request holds more than {prompt.limits.prompts} prompts.", "too_many_prompts"
        )
    if prompts and all(map(_is_tokens, prompts)):
        prompt.cannot_read(TOKEN_IDS, prompts)
        prompts = [""] * len(prompts)
    elif not prompts or not all(type(text) is str for text in prompts):
        raise BadRequestError("`prompt` must be a string, token ids, or a list of either.")
    first, *others = (Conversation.of(text, "completion") for text in prompts)
    # One refusal refuses them all, so the guards need not read the extras for each.
    return (replace(first, extras=tuple(prompt.extras)), *others)


def _is_tokens(value: object) -> bool:
    return type(value) is list and set(map(type, value)) == {int}


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def content(self, text: str) -> Json:
        return {"text": text}


class CompletionEnding(ChoicesEnding):
    def content(self, text: str, role: Json) -> Json:
        return {"text": text}


COMPLETIONS = Dialect(
    name="completions",
    path="/v1/completions",
    read=read,
    sampling=partial(read_sampling, length_keys=("max_tokens",), several=True),
    writer=CompletionWriter,
    reply_reader=ChoicesReader,
    ending=CompletionEnding,
    error_body=openai_error,
    stream_error=choices_stream_error,
    has_choices=True,
)
