"""How much memory a parsed request holds. One emoji makes a whole string four times as large."""

import sys
from itertools import chain
from typing import Any

from service.dialects.base import Call

WEIGHED_FROM = 2**13  # bytes of body; a smaller one holds too little to be worth the time
_VALUE_BYTES = 80  # about what a JSON value takes, however short it is


def parsed_size(call: Call) -> int:
    """In bytes, beside the body as it arrived. A text that is held twice counts once."""
    if len(call.raw) < WEIGHED_FROM:
        return 0
    level: list[Any] = [call.body]
    for conversation in call.conversations:
        level += conversation.tools, *conversation.extras, *conversation.glued
        for message in conversation.messages:
            level += message, message.text, message.reasoning
            level += [each.arguments for each in message.tool_calls]
    size, texts = len(call.raw), {}  # the body is copied once more on its way upstream
    while level:
        size += _VALUE_BYTES * len(level)
        texts.update({id(each): each for each in level if type(each) is str})
        objects = [each for each in level if each and type(each) is dict]
        lists = [each for each in level if each and type(each) is list]
        level = list(chain(*objects, *map(dict.values, objects), *lists))
    return size + sum(map(sys.getsizeof, texts.values()))
