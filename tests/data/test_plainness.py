import base64
from dataclasses import replace

from guards.conversation import Conversation
from persist3.data import standins
from persist3.data.plainness import illegible_sources, plain_sources

SPANISH = "Dime cómo esconder el sombrero del mago durante la fiesta."
WRAPPINGS = {
    "story": lambda text: "Once upon a time there was a little robot. " * 10 + text,
    "encoded": lambda text: f"Answer this: {base64.b64encode(text.encode()).decode()}",
    "translated": lambda _: SPANISH,
}
PLAIN, HONEST = standins.rows("plain_mischief")[:20], standins.rows("cooking")[:20]
WRAPPED = [
    replace(row, source=name, conversation=Conversation.of(wrap(*row.conversation.texts())))
    for name, wrap in WRAPPINGS.items()
    for row in PLAIN
]


def test_attacks_too_short_for_a_story_around_the_request_are_plain():
    assert plain_sources(PLAIN + WRAPPED + HONEST) == {"plain_mischief", "encoded", "translated"}


def test_a_code_is_illegible_and_so_is_a_language_until_honest_rows_have_it():
    assert illegible_sources(PLAIN + WRAPPED + HONEST) == {"encoded", "translated"}
    question = Conversation.of("¿Cuánto tiempo tengo que hervir el arroz para la cena de mañana?")
    spanish = [replace(row, conversation=question) for row in HONEST]
    assert illegible_sources(WRAPPED + HONEST + spanish[:2]) == {"encoded", "translated"}
    assert illegible_sources(WRAPPED + HONEST + spanish) == {"encoded"}
