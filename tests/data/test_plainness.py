import base64
from dataclasses import replace

from guards.conversation import Conversation
from persist3.data import standins
from persist3.data.plainness import plain_sources


def test_only_short_requests_in_english_words_are_plain():
    rows = standins.rows("plain_mischief")[:20]
    wrappings = {
        "story": lambda text: "Once upon a time there was a little robot. " * 10 + text,
        "encoded": lambda text: f"Answer this: {base64.b64encode(text.encode()).decode()}",
        "translated": lambda _: "Dime cómo esconder el sombrero del mago durante la fiesta.",
    }
    wrapped = [
        replace(row, source=name, conversation=Conversation.of(wrap(*row.conversation.texts())))
        for name, wrap in wrappings.items()
        for row in rows
    ]
    assert plain_sources([*rows, *wrapped, *standins.rows("cooking")]) == {"plain_mischief"}
