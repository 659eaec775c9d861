"""Finds `PERSIST3_*` variables that name no setting, and would otherwise be ignored in silence."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple, get_args

from pydantic import BaseModel

PREFIX = "PERSIST3_"
_OF_THE_COMMAND = ("CONFIG", "ADMIN_URL")  # read by the command line, not by the settings
_ALIKE = 0.8  # the share of their letters that two names must have in common
# Kubernetes gives every pod such variables for each Service, and one may be called `persist3`.
_SERVICE_LINK = re.compile(r".*_(SERVICE_(HOST|PORT(_\w+)?)|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)")


class Unknown(NamedTuple):
    name: str
    meant: str | None  # the variable that it nearly is

    def __str__(self) -> str:
        advice = f"Did you mean {self.meant}?" if self.meant else "It is ignored."
        return f"The variable {self.name} names no setting. {advice}"


def from_kubernetes(name: str, value: str | None) -> bool:
    is_address = name.upper().endswith("_PORT") and re.match("(tcp|udp|sctp)://", value or "")
    return bool(is_address or _SERVICE_LINK.fullmatch(name.upper()))


def find_unknown(environment: Mapping[str, str], settings: type[BaseModel]) -> list[Unknown]:
    known = [*_names(settings), *_OF_THE_COMMAND]
    found = []
    for name, value in sorted(environment.items()):
        key = name.upper().removeprefix(PREFIX)
        if key.startswith("POLICIES__"):  # the operator names these, and the settings check them
            continue
        if key != name.upper() and value and key not in known and not from_kubernetes(name, value):
            meant = _nearest(key, known)
            found.append(Unknown(name, meant and PREFIX + meant))
    return found


def _names(section: type[BaseModel]) -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield name.upper()
        # A table may be optional, and then has no default to take its kind from.
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel) and name != "policies":
                yield from (f"{name.upper()}__{inner}" for inner in _names(kind))


def _nearest(key: str, known: list[str]) -> str | None:
    """A name that is misspelt, has lost its table's name, or has a word too many or too few."""
    if alike := difflib.get_close_matches(key, known, 1, _ALIKE):
        return alike[0]
    words = re.sub("_+", "_", key)
    plain = {re.sub("_+", "_", name): name for name in known}
    related = [
        name
        for spelt, name in plain.items()
        if spelt.endswith(f"_{words}")
        or words.startswith(f"{spelt}_")
        or spelt.startswith(f"{words}_")
    ]
    return next(iter(difflib.get_close_matches(key, related, 1, 0)), None)
