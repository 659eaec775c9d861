"""Every setting. A flag wins over a `PERSIST3_*` variable, which wins over the TOML file."""

import hashlib
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    InitSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from detector.catalogue import STREAM_RATE
from guards.options import Section, ServerRoot
from guards.settings import GuardSettings, Rate
from service.errors import SetupError
from service.models.bundle import BackendName
from service.review.settings import ReviewSettings
from service.store.base import Action
from service.variables import PREFIX, Unknown, find_unknown, from_kubernetes

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_DIGEST = re.compile("[0-9a-f]{64}")
_POLICY_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)
MOST_POLICIES = 100
_ID_PLACES = ("id_header", "id_field")
_STREAMS_OF_A_POLICY = (
    *_ID_PLACES,
    "personal_keys",
    "personal_action",
    "shared_action",
    "false_alarm_rate",
    "route_to",
    "escalation_days",
)
Port = Annotated[int, Field(ge=0, le=65535)]


def _expanded(path: Path) -> Path:
    """No shell expands a `~` in the settings file."""
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError("there is no such home folder") from None


Place = Annotated[Path, AfterValidator(_expanded)]


class Streams(Section):
    id_header: str | None = None  # either of these replaces the standard end-user ids
    id_field: str | None = None  # a dotted path into the request body
    personal_keys: bool = False  # every credential belongs to one person
    personal_action: Action | None = None  # by default `strict`, and `block` for repeated refusals
    shared_action: Action = "strict"
    false_alarm_rate: Rate = STREAM_RATE  # of honest streams, within 100 requests
    route_to: str | None = None  # the model that answers under the action `route`
    escalation_days: PositiveFloat | None = None
    idle_days: PositiveFloat = 30
    max_streams: PositiveInt = 1_000_000
    max_per_credential: PositiveInt = 200_000

    @field_validator("id_header", "id_field")
    @classmethod
    def _can_match(cls, name: str | None, info: ValidationInfo) -> str | None:
        """A name that no request can match would put all of a key's users in one stream."""
        name = name and name.strip()
        if name and info.field_name == "id_header" and not _HEADER_NAME.fullmatch(name):
            raise ValueError("expected a header's name, such as X-User-Id")
        if name and not all(part and part == part.strip() for part in name.split(".")):
            raise ValueError("expected a dotted path, such as metadata.account")
        return name or None

    @model_validator(mode="after")
    def _consistent(self) -> Streams:
        if "route" in (self.personal_action, self.shared_action) and not self.route_to:
            raise ValueError("the action `route` needs `route_to`, the model to send requests to")
        if self.id_header and self.id_field:
            raise ValueError("set `id_header` or `id_field`, not both")
        return self


class Limits(Section):
    body_bytes: PositiveInt = 16 * 2**20
    nesting: PositiveInt = 64
    messages: PositiveInt = 10_000
    prompts: PositiveInt = 256  # in one completions request
    id_length: PositiveInt = 512
    requests: PositiveInt = 2048  # in flight, for each worker
    prefix_cache_bytes: PositiveInt = 256 * 2**20  # of the embedded model, for each worker
    buffered_bytes: PositiveInt = 256 * 2**20  # of memory, for what all of them hold together


class Deadlines(Section):
    """In seconds."""

    store: PositiveFloat = 1  # for an answer, not for our own queue
    connect: PositiveFloat = 5
    states: PositiveFloat = 60  # queueing and prefill
    silence: PositiveFloat = 600  # from the upstream, once the states are in
    client: PositiveFloat = 60  # for a client to send its request, or read more of its reply
    shutdown: PositiveFloat = 300  # for open streams to finish after SIGTERM


class Refusal(Section):
    message: str = "This request was declined by the service's usage policy."
    status: Annotated[int, Field(ge=400, le=499)] | None = None  # an HTTP error, not a reply


class Policy(Section):
    """What differs for some keys. Whatever it leaves out is as for the whole server."""

    keys: list[str]
    mode: Literal["enforce", "shadow", "off"] | None = None
    campaigns: bool = True  # its prompts count towards campaigns, and campaigns refuse them
    reads_harm: bool = False  # its honest prompts may teach it to serve what is like a known attack
    fail_open: bool | None = None
    allow_unread: bool | None = None
    # `Settings.under` checks these, once they are laid over the server's tables.
    streams: dict[str, Any] = Field(default_factory=dict)
    guards: dict[str, Any] = Field(default_factory=dict, repr=False)  # which may hold secrets
    refusal: dict[str, Any] = Field(default_factory=dict)

    @field_validator("keys")
    @classmethod
    def _digests(cls, keys: list[str]) -> list[str]:
        digests = [key.strip().lower() for key in keys]
        if not all(map(_DIGEST.fullmatch, digests)):
            raise ValueError("expected each key's SHA-256 in hex: printf %s KEY | sha256sum")
        if hashlib.sha256().hexdigest() in digests:
            raise ValueError("one is the SHA-256 of nothing, which would match keyless requests")
        return digests

    @field_validator("streams")
    @classmethod
    def _not_of_the_store(cls, given: dict[str, Any]) -> dict[str, Any]:
        if others := sorted(set(given) - set(_STREAMS_OF_A_POLICY)):
            raise ValueError(f"a policy can set {', '.join(_STREAMS_OF_A_POLICY)}, not {others[0]}")
        # An id is in one place, so the policy's replaces the server's of either kind.
        return dict.fromkeys(_ID_PLACES, "") | given if given.keys() & _ID_PLACES else given


def _laid_over(below: object, above: object) -> object:
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    return below | {key: _laid_over(below.get(key), value) for key, value in above.items()}


def _user_folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default) / "persist3"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_nested_delimiter="__", env_ignore_empty=True, extra="forbid"
    )

    host: str = "127.0.0.1"
    port: Port = 8080
    admin_host: str = "127.0.0.1"
    admin_port: Port = 8081
    admin_token: SecretStr | None = None
    gateway_token: SecretStr | None = None  # for the gateways' routes, and no other
    workers: PositiveInt = 1
    data_dir: Place = Field(default_factory=lambda: _user_folder("XDG_DATA_HOME", ".local/share"))
    cache_dir: Place = Field(default_factory=lambda: _user_folder("XDG_CACHE_HOME", ".cache"))
    redis: SecretStr | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    upstream: ServerRoot | None = None
    upstream_key: SecretStr | None = None  # for our own requests; callers bring theirs
    worker_secret: SecretStr | None = None
    pooling_url: ServerRoot | None = None
    backend: BackendName | None = None  # for `calibrate`; when serving, the bundle says
    model: str | None = None  # likewise
    bundle: Annotated[list[Place], NoDecode] = []  # one for each served model
    monitor: Literal["default", "paper", "sr-dkw", "sr-raw"] = "default"

    shadow: bool = False
    fail_open: bool = False
    allow_unread: bool = False  # serve input that the back end cannot read, such as an image
    pass_routes: list[str] = []  # routes that generate nothing, such as /v1/embeddings
    cors_origins: list[str] = ["*"]  # the web pages that may call the client port

    streams: Streams = Streams()
    limits: Limits = Limits()
    deadlines: Deadlines = Deadlines()
    refusal: Refusal = Refusal()
    guards: GuardSettings = GuardSettings()
    review: ReviewSettings = ReviewSettings()
    policies: Annotated[dict[str, Policy], Field(max_length=MOST_POLICIES)] = {}

    @field_validator("bundle", mode="before")
    @classmethod
    def _one_or_more(cls, paths: object) -> object:
        return paths.split(os.pathsep) if isinstance(paths, str) else paths

    @field_validator(
        "admin_token", "gateway_token", "redis", "upstream_key", "worker_secret", mode="before"
    )
    @classmethod
    def _trimmed(cls, secret: object) -> object:
        """One that was read from a file often ends in a line break."""
        return secret.strip() or None if isinstance(secret, str) else secret

    @model_validator(mode="after")
    def _consistent(self) -> Settings:
        if self.gateway_token and self.gateway_token == self.admin_token:
            raise ValueError("gateway_token: it must differ from `admin_token`")
        owners: dict[str, str] = {}
        for name, policy in self.policies.items():
            if not _POLICY_NAME.fullmatch(name):
                raise ValueError("policies: a name is up to 64 letters, digits, `-` and `_`")
            for key in policy.keys:
                if owners.setdefault(key, name) != name:
                    raise ValueError(f"policies.{name}.keys: one is also in {owners[key]}")
            self.under(name)
        return self

    def routes(self) -> set[str]:
        """Each model that `streams.route_to` names, under any policy."""
        every = (self, *map(self.under, self.policies))
        return {own.streams.route_to for own in every if own.streams.route_to}

    def under(self, name: str) -> Settings:
        """The settings as they are for one policy's keys."""
        policy = self.policies[name]
        own = policy.model_dump(include={"fail_open", "allow_unread"}, exclude_none=True)
        if policy.mode:
            own["shadow"] = policy.mode == "shadow"
        for table in ("streams", "guards", "refusal"):
            section: Section = getattr(self, table)
            merged = _laid_over(section.model_dump(exclude_unset=True), getattr(policy, table))
            try:
                own[table] = section.model_validate(merged)
            except ValidationError as error:
                raise ValueError(_faults(error, "policies", name, table)) from None
        return self.model_copy(update=own)


def unknown_variables() -> list[Unknown]:
    return find_unknown(os.environ, Settings)


def load_settings(config: Path | None = None, **flags: Any) -> Settings:
    """Flags that are None were not given."""
    if near_misses := [each for each in unknown_variables() if each.meant]:
        raise SetupError(" ".join(map(str, near_misses)))
    from_file = _read_toml(config) if config else {}

    class Layered(Settings):
        @classmethod
        def settings_customise_sources(
            cls, settings_cls: type[BaseSettings], *_: Any, **given: PydanticBaseSettingsSource
        ) -> tuple[PydanticBaseSettingsSource, ...]:
            file = InitSettingsSource(settings_cls, from_file)
            variables = EnvSettingsSource(settings_cls)
            variables.env_vars = {
                name: value
                for name, value in variables.env_vars.items()
                if not from_kubernetes(name, value)
            }
            return given["init_settings"], variables, file

    try:
        layered = Layered(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        raise SetupError(f"Bad settings. {_faults(error)}") from None
    except SettingsError as error:
        raise SetupError(f"Bad settings: {error}. A list or table is written as JSON.") from None
    return Settings.model_construct(**dict(layered))


def _faults(error: ValidationError, *within: str) -> str:
    """Without the values, which may be secrets."""
    return "; ".join(_fault((*within, *e["loc"]), e["type"], e["msg"]) for e in error.errors())


def _fault(where: tuple[int | str, ...], kind: str, message: str) -> str:
    if kind == "extra_forbidden":
        message = "there is no such setting"
    message = message.removeprefix("Value error, ")
    return f"{'.'.join(map(str, where))}: {message}" if where else message


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read the settings file {path}: {error}") from None
