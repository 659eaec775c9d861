"""The deployment's sample of its own traffic, as one more honest source."""

from dataclasses import dataclass, replace

import numpy as np

from detector.paper.sources import ENOUGH_ROWS
from detector.states import States, StoredBits
from guards.conversation import Conversation, Shape
from persist3.data.rows import Row
from persist3.data.sampling import Loaded
from persist3.fitting.deployment import active_bundle, read_sample
from service.backends import BACKENDS
from service.errors import SetupError
from service.models.bundle import Bundle
from service.settings import Settings

SOURCE = "live"


@dataclass(frozen=True, slots=True)
class Live:
    bundle: Bundle  # the one serving, whose model and layers the sample has
    rows: list[Row]  # without text, which the sample never had
    states: States

    def joined(self, loaded: Loaded) -> Loaded:
        given, live = loaded.states.bits, self.states.bits
        bits = StoredBits(
            (len(given) + len(live), *given.shape[1:]),
            lambda row: given[row] if row < len(given) else live[row - len(given)],
        )
        own = np.arange(len(given), len(bits))
        chosen = np.concatenate([np.asarray(loaded.states.take(slice(None)).chosen), own])
        states = States(self.states.layers, bits, chosen, loaded.states.tokens)
        return replace(loaded, rows=loaded.rows + self.rows, states=states)


def live_bundle(settings: Settings) -> Bundle:
    """The one that is serving. A calibration with its sample takes its back end and model."""
    bundle = active_bundle(settings)
    if bundle is None:
        raise SetupError("--live found no deployment. Give its --data-dir, --redis or --config.")
    if BACKENDS[bundle.manifest.backend].embedded and not bundle.token_heads:
        raise SetupError(
            f"The active bundle {bundle.id} is from an earlier release, which sampled other states "
            "than the embedded model gives now. Calibrate without --live."
        )
    return bundle


def read_live(settings: Settings, bundle: Bundle, shapes: tuple[Shape, ...]) -> Live:
    layers = bundle.manifest.layers
    distinct = {entry.states.bits: entry for entry in read_sample(settings, bundle.manifest.model)}
    found = [(entry, entry.states.unpack()) for entry in distinct.values()]
    usable = [(entry, states) for entry, states in found if set(layers) <= set(states.layers)]
    rows: list[Row] = []
    values = []
    for shape in shapes:
        own = [(entry, states) for entry, states in usable if entry.shape == shape]
        if len(own) < ENOUGH_ROWS:
            if shape != "chat":
                continue
            raise SetupError(
                f"The live sample has {len(own)} chat prompts and needs {ENOUGH_ROWS}. Set "
                "`sample_size` under [review], and let more callers' traffic pass. Flagged "
                "prompts and escalated streams are not sampled: if those are honest, mark them so, "
                "run `persist3 enrol --activate`, and then `persist3 review shadow --reset`."
            )
        # One caller's prompts resemble each other, so they share a split if callers are many.
        many = len({entry.stream for entry, _ in own}) >= ENOUGH_ROWS
        for entry, states in own:
            goal = entry.stream if many else None
            rows.append(Row(entry.id, Conversation((), shape=shape), SOURCE, goal_id=goal))
            values.append(States.from_floats(layers, states.pick(layers)).bits[:])
    return Live(bundle, rows, States(layers, np.concatenate(values)))
