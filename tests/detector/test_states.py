import numpy as np

from detector.states import States


def test_every_bfloat16_value_is_told_finite_or_not():
    every = States((1,), np.arange(2**16, dtype=np.uint16).reshape(-1, 1, 1))
    found = [States((1,), value[None]).finite() for value in every.bits]
    assert found == np.isfinite(every.pick([1])).ravel().tolist()
