"""Which policy a request comes under, by its API key."""

import hashlib
from dataclasses import dataclass, replace

from service.errors import BadRequestError
from service.http.headers import Headers
from service.pipeline.identity import credential_of
from service.pipeline.mode import ENFORCING, Mode
from service.settings import Settings


@dataclass(frozen=True, slots=True)
class Policy:
    name: str  # empty for the keys that no policy lists
    settings: Settings  # the server's, with the policy's own in their place
    mode: Mode
    campaigns: bool = True

    @classmethod
    def of(cls, settings: Settings, name: str = "") -> Policy:
        if not name:
            return cls("", settings, Mode.of(settings))
        own, section = settings.under(name), settings.policies[name]
        checking = section.mode != "off"
        mode = replace(
            Mode.of(own),
            enforcing=checking and not own.shadow,
            checking=checking,
            # One application's trial must not undo an emergency stop.
            obeys_switches=not (own.shadow and settings.shadow),
        )
        return cls(name, own, mode, section.campaigns)


class Policies:
    def __init__(self, settings: Settings) -> None:
        self.default = Policy.of(settings)
        self._named = {name: Policy.of(settings, name) for name in settings.policies}
        self.all = [self.default, *self._named.values()]
        self._by_digest = {
            digest: self._named[name]
            for name, section in settings.policies.items()
            for digest in section.keys
        }

    def named(self, name: str) -> Policy:
        """A record can outlast its policy, whose keys then come under the default."""
        return self._named.get(name, self.default)

    def of_digest(self, digest: str) -> Policy | None:
        return self._by_digest.get(digest)

    def of_request(self, headers: Headers) -> Policy:
        if not self._by_digest:
            return self.default
        try:
            digest = hashlib.sha256(credential_of(headers)).hexdigest()
        except BadRequestError:
            # The checks turn it down. Shadow mode would let it pass, whichever key it holds.
            return replace(self.default, mode=ENFORCING)
        return self._by_digest.get(digest, self.default)
