"""Protected strings, found in a reply however it is spelled, spaced or split."""

import unicodedata
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING

from guards.base import Finding, GuardError, Subject
from guards.loading import GuardModel, Resources
from guards.replies.escapes import split_unfinished, unescape

if TYPE_CHECKING:  # the settings import this module
    from guards.settings import GuardSettings

_CACHED_CHARACTERS = 50_000
# Marks and letters that show nothing, beside the format characters.
_BLANKS = ("VARIATION SELECTOR", "GRAPHEME JOINER", "HANGUL FILLER", "SEONG FILLER", "ERN BLANK")


class _Folding(dict[int, str]):
    def __missing__(self, code: int) -> str:
        plain = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", chr(code)).casefold())
        folded = "".join(filter(_counts, plain))
        if len(self) < _CACHED_CHARACTERS:
            self[code] = folded
        return folded


def _counts(character: str) -> bool:
    name = unicodedata.name(character, "")
    return not (
        character.isspace()
        or unicodedata.combining(character)
        or unicodedata.category(character) == "Cf"
        or any(blank in name for blank in _BLANKS)
    )


_FOLDING = _Folding()


def fold(text: str) -> str:
    """Drop case, width, accents and spacing. It goes by characters, so pieces fold like a whole."""
    return text.translate(_FOLDING)


class Secrets:
    """An Aho-Corasick automaton: a step for each character, however many strings there are."""

    name = "secrets"

    def __init__(self, values: Iterable[str]) -> None:
        self._values = list(values)
        self.next: list[dict[str, int]] = [{}]
        self.depth = [0]
        self.ends = [False]
        for value in self._values:
            self._add(fold(value))
        self.back = [0] * len(self.next)
        queue = deque(self.next[0].values())
        while queue:
            node = queue.popleft()
            for character, child in self.next[node].items():
                back = self.back[node]
                while back and character not in self.next[back]:
                    back = self.back[back]
                self.back[child] = self.next[back].get(character, 0)
                self.ends[child] |= self.ends[self.back[child]]
                queue.append(child)

    def _add(self, folded: str) -> None:
        node = 0
        for character in folded:
            if character not in self.next[node]:
                self.next[node][character] = len(self.next)
                self.next.append({})
                self.depth.append(self.depth[node] + 1)
                self.ends.append(False)
            node = self.next[node][character]
        self.ends[node] = True

    async def check(self, subject: Subject) -> Finding | None:
        if subject.reply is None:
            return None
        hit = Scanner(self).feed(subject.reply.whole_text(), 0)
        return Finding(float(hit), hit)

    async def self_test(self) -> None:
        if not all(Scanner(self).feed(f"It is {value}.", 0) for value in self._values):
            raise GuardError("it misses one of its own strings")


async def load(settings: GuardSettings, resources: Resources) -> GuardModel:
    secrets = Secrets(value.get_secret_value() for value in settings.secrets.values)
    await secrets.self_test()
    return GuardModel(for_replies=[secrets])


class Scanner:
    """Reads one text piece by piece, both as it stands and with JSON escapes resolved."""

    def __init__(self, secrets: Secrets) -> None:
        self._plain = _Track(secrets)
        self._resolved: _Track | None = None  # the same as the plain one until a backslash comes
        self._unfinished = ""

    def feed(self, piece: str, mark: int) -> bool:
        """Whether a protected string ends in this piece. Marks must not decrease."""
        if self._resolved is None and "\\" in piece:
            self._resolved = self._plain.copy()
        if self._resolved:
            joined = bool(self._unfinished)
            whole, self._unfinished = split_unfinished(self._unfinished + piece)
            if self._resolved.feed(unescape(whole), mark, joined, bool(self._unfinished)):
                return True
        return self._plain.feed(piece, mark)

    @property
    def held_from(self) -> int | None:
        """The mark of the first piece that may yet turn out to be part of a protected string."""
        plain = self._plain.held[0][0] if self._plain.held else None
        if not (self._resolved and self._resolved.held):
            return plain
        resolved = self._resolved.held[0][0]
        return resolved if plain is None else min(plain, resolved)


class _Track:
    def __init__(self, secrets: Secrets) -> None:
        self.secrets = secrets
        self.node = 0
        self.read = 0
        self.held: deque[tuple[int, int]] = deque()  # a piece's mark, and `read` after it

    def copy(self) -> _Track:
        twin = _Track(self.secrets)
        twin.node, twin.read, twin.held = self.node, self.read, self.held.copy()
        return twin

    def feed(self, piece: str, mark: int, joined: bool = False, open_ended: bool = False) -> bool:
        """Pieces that share an escape are held as one: this is `joined` to an `open_ended` one."""
        steps, back, ends = self.secrets.next, self.secrets.back, self.secrets.ends
        folded, node = fold(piece), self.node
        for character in folded:
            while node and character not in steps[node]:
                node = back[node]
            node = steps[node].get(character, 0)
            if ends[node]:
                return True
        self.node = node
        self.read += len(folded)
        held = self.held
        held.append((held.pop()[0] if joined else mark, self.read))
        clear = self.read - self.secrets.depth[node]
        while len(held) > open_ended and held[0][1] <= clear:
            held.popleft()
        return False
