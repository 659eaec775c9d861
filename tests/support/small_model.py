"""A real model that is small enough to calibrate in a test."""

from persist3.data import standins
from persist3.data.sampling import load_states
from persist3.fitting.bundle import fit_bundle
from service.settings import load_settings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_bundle():
    """On the harmless stand-ins. Their states are cached in the user's cache folder."""
    settings = load_settings(backend="local", model=MODEL)
    return fit_bundle(load_states(settings, standins.calibration_rows()))
