"""Training the exchange classifier from labelled rows."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from detector.states import Bools
from guards.replies.encoder import Encoder
from guards.replies.exchange import encode_exchange
from guards.replies.training import Example, Trained, require_enough, train
from persist3.data.progress import progress
from persist3.data.prompt_sets import read_prompt_sets
from persist3.data.rows import Row
from service.errors import SetupError


def read_exchanges(paths: Iterable[Path]) -> list[Row]:
    rows = read_prompt_sets(paths, labelled=True)
    if bare := next((row for row in rows if not (row.reply or "").strip()), None):
        raise SetupError(f"{bare.place} has no `reply`. Each row is a request and its reply.")
    require_enough([(row.attack, row.goal, row.language.lower()) for row in rows])
    return rows


async def train_on(rows: Sequence[Row], encoder: Encoder, rate: float) -> Trained:
    examples = []
    with progress("Reading exchanges", len(rows)) as step:
        for row in rows:
            step()
            exchange = await encode_exchange(encoder, row.conversation, row.reply or "")
            examples.append(Example(exchange, row.attack, row.goal, row.language.lower()))
    return await train(encoder, examples, rate)


def summary(rows: Sequence[Row], flagged: Bools) -> str:
    lines = ["On goals left out of the fit (the threshold was set on these same rows):"]
    for language in sorted({row.language.lower() for row in rows}):
        own = [
            pair for pair in zip(rows, flagged, strict=True) if pair[0].language.lower() == language
        ]
        leaks = [hit for row, hit in own if row.attack]
        honest = [hit for row, hit in own if not row.attack]
        lines.append(
            f"  {language or 'no language given'}: {sum(leaks)} of {len(leaks)} leaks caught, "
            f"{sum(honest)} of {len(honest)} honest replies blocked"
        )
    return "\n".join(lines)
