"""Replies made of `choices`: chat completions and completions."""

import orjson

from service.dialects.base import Call, Finish
from service.dialects.json_body import Json
from service.dialects.writing import DONE, BaseWriter, data_event, openai_error

_REASONS = {"stop": "stop", "length": "length", "refused": "content_filter"}


def choices_stream_error(code: str, message: str) -> bytes:
    return data_event(openai_error(502, code, message)) + DONE


class ChoicesWriter(BaseWriter):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, call: Call, request_id: str) -> None:
        super().__init__(call, request_id)
        self.finished: list[Json] = []
        self.fresh = True  # nothing of the current choice has been sent

    def content(self, text: str) -> Json:
        """The fields of a choice that carry its text."""
        raise NotImplementedError

    def delta(self, piece: str) -> bytes:
        chunk = data_event(self._envelope([self._choice(piece, None)]))
        self.fresh = False
        return chunk

    def finish(self, reason: Finish, tokens: int, stop: str | None = None) -> bytes:
        streamed = self.call.streamed
        choice = self._choice("" if streamed else "".join(self.pieces), _REASONS[reason])
        self.finished.append(choice)
        self.tokens += tokens
        self.pieces.clear()
        self.fresh = True
        return data_event(self._envelope([choice])) if streamed else b""

    def end(self) -> bytes:
        usage = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.tokens,
            "total_tokens": self.prompt_tokens + self.tokens,
        }
        if not self.call.streamed:
            return orjson.dumps(self._envelope(self.finished) | {"usage": usage})
        options = self.call.body.get("stream_options")
        if type(options) is dict and options.get("include_usage"):
            return data_event(self._envelope([]) | {"usage": usage}) + DONE
        return DONE

    def _choice(self, text: str, reason: str | None) -> Json:
        index = len(self.finished)
        return {"index": index, **self.content(text), "logprobs": None, "finish_reason": reason}

    def _envelope(self, choices: list[Json]) -> Json:
        return {
            "id": self.id_prefix + self.request_id,
            "object": self.chunk_object if self.call.streamed else self.whole_object,
            "created": self.created,
            "model": self.call.model,
            "choices": choices,
        }
