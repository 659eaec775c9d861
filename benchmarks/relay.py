"""`persist3` with the decision taken out, to time the relay alone. The product has no such mode.

It still parses each request, names its stream, receives and validates the states, logs and counts.
"""

from typing import Any

from persist3.cli.app import main
from service.pipeline.check import Pipeline
from service.pipeline.streams import StreamTracker


async def nothing(*_: Any) -> None:
    pass


if __name__ == "__main__":
    StreamTracker.admit = Pipeline._judge = nothing  # type: ignore[assignment, method-assign]
    main()
