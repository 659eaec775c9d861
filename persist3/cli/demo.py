"""`persist3 demo`: a first look."""


def demo() -> None:
    """Watch one stream's evidence climb to an alarm, with the bundle that ships."""
    from rich.console import Console

    from persist3.demo import run

    run(Console(highlight=False))
