"""What the console's buttons do.

Each form carries what its page showed as `seen`, so an action from a stale page is refused.
"""

import hmac
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel, Field, TypeAdapter
from starlette.datastructures import FormData, UploadFile

from service.admin import corrections, schemas, search
from service.admin.access import COOKIE, SESSION_SECONDS, form_key
from service.admin.notices import Notice, count
from service.admin.operations import Actor, Ops
from service.admin.pages import own_path, render
from service.errors import BadRequestError
from service.review.items import Ruling
from service.review.operations import Traces
from service.review.rulings import Seen

router = APIRouter()

UPLOAD = "/bundles/upload"
_SEEN_RULINGS = TypeAdapter(dict[str, Ruling | None])
_FOLLOW = "Every worker follows within a few seconds."


class EraseOlder(BaseModel):
    days: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    enrolled: bool = False


class ResetShadow(BaseModel):
    seen: float | None = None


@dataclass(frozen=True, slots=True)
class Submission:
    """A form that a browser sent, and the ways to answer it."""

    request: Request
    fields: FormData

    def text(self, name: str) -> str:
        return str(self.fields.get(name, "")).strip()

    def read[T: BaseModel](self, kind: type[T], **more: object) -> T:
        given = {name: self.fields[name] for name in kind.model_fields if name in self.fields}
        return kind.model_validate(given | more)

    @property
    def seen(self) -> str | None:
        return self.text("seen") if "seen" in self.fields else None

    @property
    def ticked(self) -> list[str]:
        if "id" not in self.fields:
            raise BadRequestError("Tick at least one prompt. Nothing was changed.")
        return list(map(str, self.fields.getlist("id")))

    @property
    def seen_rulings(self) -> Seen:
        return _SEEN_RULINGS.validate_python(
            {key: self.text(f"ruling of {key}") or None for key in self.ticked}
        )

    @property
    def confirmed(self) -> bool:
        return "confirmed" in self.fields

    def ask(self, question: str, warning: str, button: str) -> Response:
        """A page that says what the form would do, and sends it again once that is confirmed."""
        words = {"question": question, "warning": warning, "button": button}
        fields, back = self.fields.multi_items(), own_path(self.text("next"))
        return render(self.request, "confirm", 200, fields=fields, back=back, **words)

    def done(self, notice: Notice | str | None, to: str | None = None) -> Response:
        """Back to the page that held the form, unless that page is gone."""
        response = RedirectResponse(own_path(to or self.text("next")), 303)
        if notice:
            notice = Notice(text=notice) if isinstance(notice, str) else notice
            notice.send(self.request, response)
        return response


async def _submission(request: Request) -> Submission:
    if request.scope["path"] == UPLOAD:
        return Submission(request, await request.form(max_files=1))
    pairs = parse_qsl((await request.body()).decode(errors="replace"), keep_blank_values=True)
    return Submission(request, FormData([*pairs]))


async def _own_submission(request: Request) -> Submission:
    form = await _submission(request)
    request.state.next = form.text("next")  # where an error is shown
    if not hmac.compare_digest(form.text("key").encode(), form_key(request).encode()):
        message = "That page is from an earlier session, so nothing was changed. Try again."
        raise BadRequestError(message, "cross_site", 403)
    return form


Form = Annotated[Submission, Depends(_own_submission)]


@router.get("/sign-in")
async def sign_in_page(request: Request) -> Response:
    return render(request, "sign_in", next="/", wrong=False, lost=False)


@router.post("/sign-in")
async def sign_in(request: Request, ops: Ops) -> Response:
    form = await _submission(request)
    if not await ops.access.accepts(form.text("token")):
        lost = "lost" in form.fields
        return render(request, "sign_in", 401, next=form.text("next"), wrong=True, lost=lost)
    response = form.done(None)
    secure = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
    cookie = await ops.access.sign_in(form.text("name"))
    # Lax, so that a link from a dashboard or a chat message arrives signed in.
    response.set_cookie(
        COOKIE, cookie, SESSION_SECONDS, secure=secure, httponly=True, samesite="lax"
    )
    return response


@router.post("/sign-out")
async def sign_out(ops: Ops, form: Form) -> Response:
    await ops.access.sign_out(form.request)
    response = form.done(None, "/sign-in")
    response.delete_cookie(COOKIE)
    return response


@router.post("/streams/{stream_id}/release")
async def release(ops: Ops, actor: Actor, form: Form, stream_id: str) -> Response:
    body = form.read(schemas.StreamChange)
    await ops.release(stream_id, actor, body.note, body.seen)
    return form.done("Released. The stream starts again with an empty window.")


@router.post("/streams/{stream_id}/escalate")
async def escalate(ops: Ops, actor: Actor, form: Form, stream_id: str) -> Response:
    body = form.read(schemas.Escalate)
    await ops.escalate(stream_id, body.action, actor, body.note, body.seen)
    return form.done("Escalated.")


@router.post("/streams/{stream_id}/false-alarm")
async def false_alarm(ops: Ops, actor: Actor, form: Form, stream_id: str) -> Response:
    body = form.read(schemas.FalseAlarm, ids=form.ticked)
    done = await corrections.false_alarm(ops, stream_id, body, actor, form.seen_rulings)
    text = f"Released, and marked {count(done.marked, 'prompt')} honest."
    if done.enrolment:
        notice = Notice(text=f"{text} Enrolment has begun.", link=("Follow it", "/bundles"))
        return form.done(notice)
    return form.done(_after_ruling(text, done))


@router.post("/review")
async def rule(ops: Ops, actor: Actor, form: Form) -> Response:
    body = form.read(schemas.Rule, ids=form.ticked, seen=form.seen_rulings)
    ruled, prompts = await corrections.rule(ops, body, actor), count(len(body.ids), "prompt")
    if body.ruling == "dismissed":
        return form.done(f"Dismissed {prompts}.")
    text = f"Marked {prompts} honest." if body.ruling == "honest" else f"Confirmed {prompts}."
    return form.done(_after_ruling(text, ruled))


@router.post("/streams/{stream_id}/erase")
async def erase_stream(ops: Ops, actor: Actor, form: Form, stream_id: str) -> Response:
    traces = await ops.traces(stream_id)
    if not form.confirmed and traces != Traces():
        return form.ask("Erase this stream’s records?", _would_erase(traces), "Erase")
    await ops.erase_stream(stream_id, actor)
    remains = await ops.directory.describe([stream_id])
    return form.done(_erased(traces), None if remains else "/streams")


@router.post("/users/erase")
async def erase_user(ops: Ops, actor: Actor, form: Form) -> Response:
    user = str(form.fields.get("user", ""))
    if not form.confirmed:
        found = [await ops.traces(stream.id) for stream in await ops.directory.of_user(user)]
        if (traces := sum(found, Traces())) != Traces():
            return form.ask(f"Erase “{user}” everywhere?", _would_erase(traces), "Erase")
    _, traces = await ops.erase_user(user, actor)
    return form.done(_erased(traces), "/streams")


@router.post("/erase")
async def erase_older(ops: Ops, actor: Actor, form: Form) -> Response:
    body = form.read(EraseOlder)
    if not form.confirmed:
        question = f"Erase every prompt older than {body.days:g} days?"
        enrolled = "are erased too" if body.enrolled else "stay"
        return form.ask(question, f"Enrolled prompts {enrolled}. This cannot be undone.", "Erase")
    return form.done(_erased(Traces(await ops.erase_older(body.days, body.enrolled, actor))))


@router.post("/rulings/{example_id}/erase")
async def erase_example(ops: Ops, actor: Actor, form: Form, example_id: str) -> Response:
    if not form.confirmed:
        warning = "The next enrolment unlearns it. This cannot be undone."
        return form.ask("Erase this prompt and its ruling?", warning, "Erase")
    await ops.erase_example(example_id, actor)
    return form.done(_erased(Traces(prompts=1)), "/rulings")


@router.post("/keys/identify")
async def identify_key(ops: Ops, actor: Actor, form: Form) -> Response:
    key = schemas.Identify.model_validate({"key": form.text("api_key")}).key
    return form.done(None, f"/keys/{await ops.identify_key(key.get_secret_value(), actor)}")


@router.post("/keys/{credential}/name")
async def name_key(ops: Ops, actor: Actor, form: Form, credential: str) -> Response:
    body = form.read(schemas.NameKey)
    await ops.name_key(credential, body.name, actor, body.seen)
    return form.done("The key has its new name." if body.name else "The key has no name now.")


@router.post("/enrol")
async def enrol(ops: Ops, actor: Actor, form: Form) -> Response:
    await ops.enrolment.start(ops.model(form.text("model")), actor)
    return form.done(None)


@router.post(UPLOAD)
async def upload(ops: Ops, actor: Actor, form: Form) -> Response:
    file = form.fields.get("bundle")
    try:
        if not isinstance(file, UploadFile):
            raise BadRequestError("Choose a bundle file.")
        bundle = await ops.upload(await file.read(), actor)
    finally:
        await form.fields.close()
    return form.done(f"Stored {bundle.id}. Uploading a bundle does not activate it.")


@router.post("/bundles/{bundle_id}/activate")
async def activate(ops: Ops, actor: Actor, form: Form, bundle_id: str) -> Response:
    await ops.activate(bundle_id, actor, form.seen)
    return form.done(f"Activated {bundle_id}. {_FOLLOW}")


@router.post("/bundles/{bundle_id}/rollback")
async def roll_back(ops: Ops, actor: Actor, form: Form, bundle_id: str) -> Response:
    await ops.roll_back(form.text("model"), actor, form.seen, bundle_id)
    return form.done(f"Rolled back to {bundle_id}. {_FOLLOW}")


@router.post("/switches")
async def switch(ops: Ops, actor: Actor, form: Form) -> Response:
    body = form.read(schemas.Flip)
    name = await ops.switch_name(body.scope, body.name)
    what = f"{'model' if body.scope == 'model' else 'key'} {name}"
    if body.off and not form.confirmed:
        whose = "from every caller"
        if body.scope == "credential":
            whose = f"from all its users ({count((await search.key(ops, name)).streams, 'stream')})"
        effect = "recorded as refused, though served" if ops.settings.shadow else "refused"
        warning = f"Its requests will be {effect}, {whose}, until it is switched on again."
        return form.ask(f"Switch the {what} off?", warning, "Switch off")
    await ops.switch(body.scope, name, body.off, actor, body.note, form.seen)
    return form.done(f"The {what} is switched {'off' if body.off else 'on'}. {_FOLLOW}")


@router.post("/shadow/reset")
async def reset_shadow(ops: Ops, actor: Actor, form: Form) -> Response:
    if not form.confirmed:
        warning = "The report’s counts and rows are deleted for good."
        if shadow := ops.modes.shadow:
            escalations = count((await shadow.counts()).escalated, "shadow escalation")
            warning += f" This also releases {escalations}."
        return form.ask("Start the report afresh?", warning, "Start afresh")
    await ops.reset_shadow(actor, form.read(ResetShadow).seen)
    return form.done("The report starts again from now.")


def _after_ruling(text: str, ruled: schemas.Ruled) -> Notice:
    if ruled.conflicts:
        return Notice(
            text=f"{text} But the same text has the opposite ruling on "
            f"{count(len(ruled.conflicts), 'other prompt')}, and enrolment stops until they agree.",
            tone="warn",
            link=("See the other ruling", f"/rulings/{ruled.conflicts[0]}"),
        )
    if not ruled.enrolled:
        return Notice(text=f"{text} No text was kept, so there is nothing to enrol.", tone="warn")
    return Notice(
        text=f"{text} This takes effect at the next enrolment.", link=("Enrol", "/bundles")
    )


def _listed(traces: Traces) -> str:
    prompts = count(traces.prompts, "prompt") + f" ({traces.enrolled:,} enrolled)" * bool(
        traces.enrolled
    )
    parts = {
        prompts: traces.prompts,
        count(traces.alarms, "past alarm"): traces.alarms,
        count(traces.samples, "sampled state"): traces.samples,
        f"{count(traces.report_rows, 'row')} of the shadow report": traces.report_rows,
        f"the user’s id on {count(traces.user_ids, 'stream')}": traces.user_ids,
    }
    *others, last = (words for words, number in parts.items() if number)
    return f"{', '.join(others)} and {last}" if others else last


def _would_erase(traces: Traces) -> str:
    return f"This erases {_listed(traces)}. It cannot be undone. Any escalation stands."


def _erased(traces: Traces) -> Notice:
    if traces == Traces():
        return Notice(text="There was nothing to erase.", tone="warn")
    return Notice(text=f"Erased {_listed(traces)}.")
