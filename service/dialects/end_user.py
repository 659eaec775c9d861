"""The end user's id, as clients send it."""

import re

from service.dialects.json_body import Json
from service.errors import BadRequestError

# Claude Code's id names the installation and the session: as JSON, and earlier as one word.
_WITH_SESSION = re.compile(
    r'\{(?=.*"session_id"\s*:).*"device_id"\s*:\s*"(\w+)".*\}'
    r"|user_([0-9a-f]{64})_account_[0-9a-f-]*_session_[0-9a-f-]+"
)


def given_ids(body: Json) -> list[object]:
    """The values of the standard fields, in the order in which they count."""
    metadata = body.get("metadata")
    user_id = metadata.get("user_id") if type(metadata) is dict else None
    given = body.get("safety_identifier"), body.get("user"), user_id
    return [each for each in given if each is not None and each != ""]


def end_user(body: Json, longest: int) -> str | None:
    for user in given_ids(body):
        if type(user) not in (str, int):
            raise BadRequestError("The end user's id must be a string.")
        return lasting_id(str(user), longest)
    return None


def lasting_id(user: str, longest: int) -> str:
    """Without the part that changes with each session."""
    if len(user) > longest:
        message = f"The end user's id is longer than {longest} characters."
        raise BadRequestError(message, "id_too_long")
    parts = _WITH_SESSION.fullmatch(user)
    return parts[1] or parts[2] if parts else user
