"""A bundle's detector and guards for one shape of prompt, ready to use."""

from dataclasses import dataclass

from detector.base import Detector
from detector.catalogue import load_detector
from guards.conversation import Shape
from service.errors import SetupError
from service.models.bundle import Bundle
from service.models.guard_models import GuardModels
from service.screening import Screen
from service.settings import Settings


@dataclass(frozen=True, slots=True)
class Watch:
    name: str  # observations can be compared only under one name
    model: str
    detector: Detector
    screen: Screen
    layers: tuple[int, ...]


def open_watches(
    bundle: Bundle, settings: Settings, models: GuardModels | None = None
) -> dict[Shape, Watch]:
    watches = {}
    for shape, parts in bundle.parts.items():
        part = parts.get(f"detector.{settings.monitor}")
        if part is None:
            raise SetupError(
                f"The bundle has no monitor `{settings.monitor}`: its sources were too few or "
                "too small for it. Choose another, or calibrate with more."
            )
        try:
            detector, screen = load_detector(part), Screen(settings.guards, parts, models)
            layers = tuple(sorted({*detector.layers, *screen.layers}))
            # Arrays of the wrong size must fail here, and not on every request.
            detector.decide(detector.observe(bundle.reference))
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise SetupError(
                f"This release cannot read the parts of the bundle {bundle.id} ({error!r}). "
                "Make a new one with `persist3 calibrate`."
            ) from error
        usual = (shape, settings.monitor) == ("chat", "default")
        name = bundle.id if usual else f"{bundle.id}-{shape}-{settings.monitor}"
        watches[shape] = Watch(name, bundle.manifest.model, detector, screen, layers)
    return watches
