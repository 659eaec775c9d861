"""The reply guards of one worker process."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from guards.base import Guard, GuardError
from guards.options import Action, GuardBase
from guards.replies.encoder import Encoder
from guards.replies.exchange import ExchangeClassifier, Head
from guards.replies.secrets import Secrets
from guards.replies.settings import ExchangeSettings
from guards.text.pretrained import LoadError
from service.backends.base import Reply
from service.dialects.base import Call
from service.dialects.fields import unsupported
from service.errors import SetupError
from service.models.guard_models import GuardModels
from service.replies.inspection import Panel
from service.replies.relay import CheckedReply
from service.settings import Settings

# Each asks for the reply in a form that no guard reads.
_OTHER_FORMS = (
    "return_token_ids",
    "return_tokens_as_token_ids",
    "enable_response_messages",
    "audio",
)


class ReplyChecks:
    def __init__(
        self, settings: Settings, secrets: Secrets | None, models: Sequence[tuple[Guard, GuardBase]]
    ) -> None:
        def panel(*actions: Action) -> Panel:
            action = settings.guards.secrets.action
            chosen = [model for model in models if model[1].action in actions]
            window = settings.guards.reply_window
            return Panel(secrets if action in actions else None, action, chosen, window)

        self._settings = settings
        self._enforcing = panel("block"), panel("flag")
        self._watching = panel(), panel("block", "flag")

    def admit(self, call: Call) -> None:
        """Raises `BadRequestError` if the call asks for a reply that could not be checked."""
        if self._enforcing[0].names():
            for key in _OTHER_FORMS:
                if call.body.get(key):
                    raise unsupported(key, "replies are checked, and can be read only as text")

    def around(
        self,
        reply: Reply,
        call: Call,
        request_id: str,
        watch_only: bool = False,
        on_block: Callable[[int], Awaitable[None]] | None = None,
    ) -> CheckedReply:
        """`on_block` gets the prompt's place, before the first byte of a refusal leaves."""
        gate, watch = self._watching if watch_only else self._enforcing
        return CheckedReply(reply, call, request_id, gate, watch, self._settings, on_block)


async def open_reply_checks(settings: Settings, started: GuardModels) -> ReplyChecks | None:
    """None if no reply guard is set up: replies then need not be parsed at all."""
    options = settings.guards
    models: list[tuple[Guard, GuardBase]] = [(each, options.judge) for each in started.reply_guards]
    values = [value.get_secret_value() for value in options.secrets.values]
    secrets = Secrets(values) if values else None
    try:
        if secrets:
            await secrets.self_test()
        if classifier := await asyncio.to_thread(_load_classifier, options.exchange):
            await classifier.self_test()
            models.append((classifier, options.exchange))
    except (LoadError, GuardError) as error:
        raise SetupError(f"A reply guard cannot start: {error}") from error
    return ReplyChecks(settings, secrets, models) if secrets or models else None


def _load_classifier(options: ExchangeSettings) -> ExchangeClassifier | None:
    if options.head is None:
        return None
    head = Head.load(options.head)
    threshold = head.threshold if options.threshold is None else options.threshold
    return ExchangeClassifier(head, Encoder(head.encoder, options.device), threshold)
