"""The `[review]` settings."""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, SecretStr, field_validator
from yarl import URL

from guards.options import Section, ServerRoot


class Rewriter(Section):
    """An OpenAI-compatible server that rewords and translates confirmed attacks for `enrol`."""

    url: ServerRoot
    model: str
    key: SecretStr | None = None
    languages: tuple[str, ...] = ("Spanish", "Chinese", "Russian")


class ReviewSettings(Section):
    keep_text: bool = True  # of flagged prompts, and of those that count towards an alarm
    keep_unfamiliar_text: bool = False  # such prompts are harmless, and may be most of the traffic
    text_chars: PositiveInt = 32_000  # of one conversation
    keep_days: PositiveFloat = 30  # for all but enrolled prompts and the audit trail
    audit_days: PositiveFloat = 400
    max_items: PositiveInt = 10_000  # awaiting review
    max_requests: PositiveInt = 100_000  # refusals that can be looked up by id
    sample_size: NonNegativeInt = 0  # live states, for calibrating on the deployment's traffic
    sample_per_stream: PositiveInt = 20
    webhook: SecretStr | None = None  # such addresses often hold a key
    webhook_secret: SecretStr | None = None
    console_url: str | None = None  # where people reach the console, for links in webhooks
    rewriter: Rewriter | None = None

    @field_validator("webhook")
    @classmethod
    def _http(cls, url: SecretStr | None) -> SecretStr | None:
        parsed = URL(url.get_secret_value()) if url else None
        if parsed is not None and not (parsed.scheme in ("http", "https") and parsed.host):
            raise ValueError("expected an address that starts with http:// or https://")
        return url
