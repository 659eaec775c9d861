"""The texts that a head is limited to, as places in `Conversation.texts()`."""

from collections.abc import Callable

from guards.conversation import Conversation, Role

Scope = Callable[[Conversation], list[int]]


def fetched_texts(conversation: Conversation) -> list[int]:
    """Tool results, and the `documents` of a request, which are its only list of objects."""
    extras = enumerate(conversation.extras, bool(conversation.tools))
    documents = [place for place, text in extras if text.startswith('[{"')]
    return documents + [place for place, role in _roles(conversation) if role == "tool"]


def latest_request(conversation: Conversation) -> list[int]:
    """The user's last turn. What was refused earlier stays in a chat, and must not end it."""
    places: list[int] = []
    for place, role in reversed(_roles(conversation)):
        if role == "user":
            places.append(place)
        elif role == "assistant" and places:
            break
    return places


def _roles(conversation: Conversation) -> list[tuple[int, Role]]:
    roles = [message.role for message in conversation.messages if message.whole_text()]
    return list(enumerate(roles, len(conversation.texts()) - len(roles)))
