"""What a long job says while it works. All on standard error, so that results can be piped."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

notices = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
_LINE_SECONDS = 5
_MOST_LINES = 100


@contextmanager
def progress(title: str, total: float) -> Iterator[Callable[..., None]]:
    """Gives a function that counts work as done. A log gets a line now and then, not a bar."""
    started = shown = time.monotonic()
    done, percent = 0.0, 0

    def advance(amount: float = 1) -> None:
        nonlocal done, shown, percent
        done += amount
        now, share = time.monotonic(), min(done / total, 1)
        # From the whole run so far: the latest seconds say little about the rest.
        left = _duration((now - started) * (1 - share) / max(share, 1e-9))
        bar.update(task, completed=done, left=left)
        due = now - shown >= _LINE_SECONDS and int(share * _MOST_LINES) > percent
        if due and not notices.is_terminal:
            shown, percent = now, int(share * _MOST_LINES)
            notices.print(f"{title}: {share:.0%}, {left}")

    columns = Progress.get_default_columns()[:-1]
    left = "{task.fields[left]}"
    with Progress(*columns, left, console=notices, disable=not notices.is_terminal) as bar:
        task = bar.add_task(title, total=total, left="")
        yield advance


def _duration(seconds: float) -> str:
    return f"about {seconds / 60:.0f} min left" if seconds >= 90 else f"{seconds:.0f} s left"
