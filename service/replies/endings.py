"""Ends a blocked stream in good form, from wherever the client has got to."""

from collections import defaultdict

from service.dialects.base import Call
from service.dialects.json_body import Json
from service.dialects.messages import message_end, text_block_delta, text_block_start
from service.dialects.responses import ResponsesWriter, text_part
from service.dialects.writing import DONE, data_event, named_event

GAP = "\n\n"  # between what the client has and the refusal


def whole_refusal(call: Call, request_id: str, message: str, choices: int = 1) -> bytes:
    writer = call.dialect.writer(call, request_id)
    start = writer.start(0)
    middle = [writer.text(message) + writer.finish("refused", 0) for _ in range(choices)]
    return b"".join([start, *middle, writer.end()])


def choice_count(call: Call) -> int:
    if call.dialect.name not in ("chat", "completions"):
        return 1
    each = call.body.get("n")
    return len(call.conversations) * (min(each, 128) if type(each) is int and each > 0 else 1)


class Ending:
    def __init__(self, call: Call, request_id: str) -> None:
        self.call = call
        self.request_id = request_id
        self.begun: Json | None = None  # the event, or the object in it, that opened the reply

    def sent(self, event: Json) -> None:
        raise NotImplementedError

    def refusal(self, message: str) -> bytes:
        if self.begun is None:
            return whole_refusal(self.call, self.request_id, message, choice_count(self.call))
        return self._rest(self.begun, message)

    def _rest(self, begun: Json, message: str) -> bytes:
        raise NotImplementedError


class ChoicesEnding(Ending):
    def __init__(self, call: Call, request_id: str) -> None:
        super().__init__(call, request_id)
        self.started: set[int] = set()
        self.spoken: set[int] = set()
        self.finished: set[int] = set()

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
        for index in sorted(self.started.union(range(choice_count(self.call))) - self.finished):
            text = GAP + message if index in self.spoken else message
            role = {} if index in self.started else {"role": "assistant"}
            chat = self.call.dialect.name == "chat"
            content = {"delta": role | {"content": text}} if chat else {"text": text}
            choice = {
                "index": index,
                **content,
                "logprobs": None,
                "finish_reason": "content_filter",
            }
            chunks.append(data_event(envelope | {"choices": [choice]}))
        return b"".join(chunks) + DONE


class MessagesEnding(Ending):
    def __init__(self, call: Call, request_id: str) -> None:
        super().__init__(call, request_id)
        self.blocks = 0
        self.in_block = False
        self.spoken = False

    def sent(self, event: Json) -> None:
        kind = event["type"]
        if kind == "message_start":
            self.begun = event
        elif kind == "content_block_start":
            self.blocks += 1
            self.in_block = True
        elif kind == "content_block_stop":
            self.in_block = False
        elif type(delta := event.get("delta")) is dict and delta.get("text"):
            self.spoken = True

    def _rest(self, begun: Json, message: str) -> bytes:
        return (
            (named_event("content_block_stop", index=self.blocks - 1) if self.in_block else b"")
            + text_block_start(self.blocks)
            + text_block_delta(self.blocks, GAP + message if self.spoken else message)
            + message_end(self.blocks, "refused", 0)
        )


class ResponsesEnding(Ending):
    def __init__(self, call: Call, request_id: str) -> None:
        super().__init__(call, request_id)
        self.events = 0
        self.items: list[Json] = []
        self.done: set[int] = set()
        self.texts: defaultdict[int, list[str]] = defaultdict(list)

    def sent(self, event: Json) -> None:
        self.events += 1
        kind, index = event.get("type"), event.get("output_index", 0)
        if kind == "response.created":
            self.begun = {**event["response"]}
        elif kind == "response.output_item.added":
            self.items.append({**event["item"]})
        elif kind == "response.output_item.done" and index < len(self.items):
            self.items[index] = event["item"]
            self.done.add(index)
        elif kind == "response.output_text.delta":
            self.texts[index].append(str(event["delta"]))

    def _rest(self, begun: Json, message: str) -> bytes:
        writer = ResponsesWriter(self.call, self.request_id)
        writer.resume(begun, self.events, len(self.items))
        chunks = []
        for index, item in enumerate(self.items):
            if index not in self.done:
                # Half a tool call is closed without its arguments, so that it cannot be run.
                item = item | {"status": "incomplete"}
                if item.get("type") == "message":
                    item["content"] = [text_part("".join(self.texts[index]))]
                chunks.append(writer.event("output_item.done", output_index=index, item=item))
            writer.earlier.append(item)
        chunks.append(writer.open_item())
        chunks.append(writer.text(GAP + message if any(self.texts.values()) else message))
        return b"".join([*chunks, writer.finish("refused", 0), writer.end()])


ENDINGS: dict[str, type[Ending]] = {
    "chat": ChoicesEnding,
    "completions": ChoicesEnding,
    "messages": MessagesEnding,
    "responses": ResponsesEnding,
}
