"""What a form's action came to, shown once on the page that follows it.

A notice travels in a signed cookie, so no link can put words on a page and no reload repeats it.
"""

import base64
import hmac
from typing import Literal

from fastapi import Request, Response
from pydantic import BaseModel

from service.admin.access import form_key

COOKIE = "persist3_notice"
_SECONDS = 60
_LONGEST = 600  # so that it fits a cookie


class Notice(BaseModel):
    text: str
    tone: Literal["good", "warn", "bad"] = "good"
    link: tuple[str, str] | None = None  # its words and its path

    def send(self, request: Request, response: Response) -> None:
        brief = self.model_copy(update={"text": self.text[:_LONGEST]})
        body = base64.urlsafe_b64encode(brief.model_dump_json().encode()).decode()
        value = f"{body}.{_signature(request, body)}"
        response.set_cookie(COOKIE, value, _SECONDS, httponly=True, samesite="lax")

    @classmethod
    def received(cls, request: Request) -> Notice | None:
        body, _, signature = request.cookies.get(COOKIE, "").partition(".")
        if not hmac.compare_digest(signature.encode(), _signature(request, body).encode()):
            return None
        return cls.model_validate_json(base64.urlsafe_b64decode(body))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _signature(request: Request, body: str) -> str:
    return hmac.new(form_key(request).encode(), body.encode(), "sha256").hexdigest()
