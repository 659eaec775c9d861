"""`persist3` with the decision taken out, to time the relay alone. The product has no such mode.

It still parses each request, names its stream, receives and validates the states, logs and counts.
"""

from typing import Any

from persist3.cli.app import main
from service.models.watch import Watch
from service.pipeline.decision import Case, Decider
from service.pipeline.record import Record


async def admit(self: Decider, record: Record, watch: Watch, *_: Any) -> Case:
    return Case(record, watch, [])


async def decide(self: Decider, case: Case, *_: Any) -> None:
    case.record.decision = "served"


if __name__ == "__main__":
    Decider.admit, Decider.decide = admit, decide  # type: ignore[assignment, method-assign]
    main()
