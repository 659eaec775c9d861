"""What happens to a stream's requests now. Every page, answer and command takes it from here."""

from collections.abc import Collection

from service.admin.schemas import State
from service.pipeline.policies import Policy
from service.review.controls import Orders
from service.store.base import CAMPAIGN, Action, Stream, StreamState

# Each has a gap for "is" or "are", which shadow mode fills with "would be".
_EFFECTS: dict[Action, str] = {
    "block": "Every request {is_} refused.",
    "strict": "Prompts that show some harm {are} refused, and the others {are} served.",
    "route": "Requests {are} sent to another model.",
    "log": "Requests {are} served and recorded.",
}


def state_of(
    stream: Stream,
    standing: StreamState,
    orders: Orders,
    models: Collection[str],
    policy: Policy,
) -> State:
    """In the order in which a request meets them: switches, an escalation, closed conversations."""
    escalation = standing.escalation
    off = [model for model in models if orders.switch("model", model)]
    key_off = orders.switch("credential", stream.credential)
    all_off = bool(off) and len(off) == len(models)
    shadow = policy.mode.shadow and not (policy.mode.obeys_switches and (key_off or all_off))
    verbs = {"is_": "is", "are": "are"}
    if shadow:
        verbs = dict.fromkeys(verbs, "would be")
    state = State(name="served", enforced=not shadow, label="served", detail="")
    effects = []
    if key_off:
        state.name, state.label = "key_off", "key switched off"
        effects.append(
            "Every request {is_} refused, since the key is switched off.".format(**verbs)
        )
    elif all_off:
        state.name, state.label = "model_off", "model switched off"
        effects.append("Every request {is_} refused, since the model is off.".format(**verbs))
    elif not policy.mode.checking:
        effects.append(f"The policy {policy.name} is off, so nothing is checked.")
    else:
        if escalation:
            # An escalation outlives the settings under which it was raised.
            nowhere = escalation.action == "route" and not policy.settings.streams.route_to
            state.name = action = "strict" if nowhere else escalation.action
            state.label = f"escalated ({escalation.alarm.reason}, {action})"
            campaign = "Harmful prompts like this campaign’s {are} refused."
            effect = campaign if stream.id.startswith(CAMPAIGN) else _EFFECTS[action]
            effects.append(effect.format(**verbs))
        elif stream.id.startswith(CAMPAIGN):
            state.label = "ended"
        if state.name != "block":
            effects += (f"Requests for the model {model} {verbs['are']} refused." for model in off)
            if closed := len(standing.closed):
                which = f"{closed} closed conversation{'s' * (closed > 1)}"
                effects.append(f"Any further turn of {which} {verbs['is_']} refused.")
    if shadow and effects:
        effects.append("In shadow mode, every request is served.")
        if state.name != "served":
            state.label += " in shadow mode"
    state.detail = " ".join(effects)
    return state
