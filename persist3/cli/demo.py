"""`persist3 demo`: a first look."""


def demo() -> None:
    """Watch one stream's evidence climb to an alarm, on harmless stand-in prompts."""
    from rich.console import Console

    from persist3.demo import run

    run(Console(highlight=False))
