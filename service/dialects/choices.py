"""Replies made of `choices`: chat completions and completions."""

import orjson

from service.dialects.base import Call, Finish
from service.dialects.json_body import Json
from service.dialects.reply_text import Pieces, ReplyReader, collect
from service.dialects.writing import DONE, BaseEnding, BaseWriter, data_event, openai_error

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


class ChoicesReader(ReplyReader):
    def _read(self, payload: Json, pieces: Pieces) -> None:
        if "choices" not in payload and payload.get("error"):
            return
        for place, choice in enumerate(payload["choices"]):
            collect(choice, int(choice.get("index", place)), "text", 0, pieces)


class ChoicesEnding(BaseEnding):
    def __init__(self, call: Call, request_id: str) -> None:
        super().__init__(call, request_id)
        self.started: set[int] = set()
        self.spoken: set[int] = set()
        self.finished: set[int] = set()

    def content(self, text: str, role: Json) -> Json:
        """The fields of a choice that carry its text."""
        raise NotImplementedError

    def sent(self, event: Json) -> None:
        for place, choice in enumerate(event.get("choices", ())):
            self.begun = event
            index = int(choice.get("index", place))
            self.started.add(index)
            delta = choice.get("delta")
            if choice.get("text") or (type(delta) is dict and delta.get("content")):
                self.spoken.add(index)
            if choice.get("finish_reason"):
                self.finished.add(index)

    def _rest(self, begun: Json, message: str) -> bytes:
        envelope = {key: begun.get(key) for key in ("id", "object", "created", "model")}
        chunks = []
        for index in sorted(self.started.union(range(self.call.choices)) - self.finished):
            text = self.after_gap(message, index in self.spoken)
            role: Json = {} if index in self.started else {"role": "assistant"}
            choice = {
                "index": index,
                **self.content(text, role),
                "logprobs": None,
                "finish_reason": "content_filter",
            }
            chunks.append(data_event(envelope | {"choices": [choice]}))
        return b"".join(chunks) + DONE
