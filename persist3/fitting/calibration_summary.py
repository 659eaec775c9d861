"""What `calibrate` prints."""

from rich.console import Console
from rich.table import Column, Table

from detector.heads.heads import PART as HEADS
from detector.heads.heads import REPLY, Heads
from detector.heads.injection import INJECTION
from detector.heads.reply import LONG_TOKENS
from guards.hidden.fitting import why_off
from guards.settings import GuardSettings
from persist3.fitting.injection import CLEAN_RATE
from persist3.fitting.rates import ATTACK_LENGTH
from service.models.bundle import Bundle

results = Console(markup=False, highlight=False, soft_wrap=True)


def print_summary(bundle: Bundle, guards: GuardSettings) -> None:
    manifest, parts = bundle.manifest, bundle.parts["chat"]
    measured = manifest.measured
    numbers = ("Rows", "Test\nprompts", "Prompts\nrefused", "Streams\nescalated")
    columns = (Column(title, justify="right") for title in numbers)
    table = Table(Column("Source", overflow="fold"), "Kind", *columns, box=None)
    for source in manifest.sources:
        if own := measured["sources"].get(source.name):
            figures = (str(own["prompts"]), f"{own['blocked']:.1%}", f"{own['escalated']:.1%}")
            table.add_row(source.name, source.kind, str(source.rows), *figures)
    results.print(table, soft_wrap=False)
    results.print("\nError rates on test rows, which no fit has read:")
    for side in ("honest", "look-alike", "attack"):
        length = ATTACK_LENGTH if side == "attack" else measured["stream_length"]
        if f"{side}_prompts_blocked" in measured:
            results.print(
                f"  {side}: {measured[f'{side}_prompts_blocked']:.2%} of prompts refused by the "
                f"guards, {measured[f'{side}_streams_escalated']:.2%} of streams escalated "
                f"within {length} prompts"
            )
    results.print("These sources are known to the bundle. `persist3 evaluate` measures new ones.\n")
    for name, own in measured.get(INJECTION, {}).items():
        results.print(
            f"Injection, with {name} held out: {own['caught']:.0%} of {own['planted']} planted "
            f"requests found, at {CLEAN_RATE:.0%} of its {own['clean']} clean rows."
        )
    if sum(own["kind"] == "benign" for own in measured["sources"].values()) == 1:
        results.print(
            "With one honest source, the thresholds keep no margin for other honest traffic, and "
            "much of it may be refused. `persist3 corpus fetch` downloads more sources.\n"
        )
    print_replies(bundle)
    heads = Heads.load(parts[HEADS])
    names = ", ".join(head.name for head in heads.heads)
    where = "every token" if heads.every_token else "the last token"
    results.print(f"The heads ({names}) read {where}, in layers {list(heads.layers)}.")
    modelled = parts["detector.paper"].meta["sources"]
    if small := [source.name for source in manifest.sources if source.name not in modelled]:
        results.print(f"Too small for the paper's monitors to know: {', '.join(small)}.")
    for guard, reason in why_off(parts, guards).items():
        results.print(f"The guard `{guard}` is off: {reason}.")


def print_replies(bundle: Bundle) -> None:
    if not (measured := bundle.manifest.measured.get(REPLY)):
        return
    numbers = (
        "Replies",
        "Mean\ntokens",
        "Halted, with its\ngoal held out",
        "With its source\nheld out",
    )
    columns = (Column(title, justify="right") for title in numbers)
    table = Table(Column("Replies of", overflow="fold"), "Kind", *columns, box=None)
    for own in measured["sources"]:
        shares = ("" if own[key] is None else f"{own[key]:.1%}" for key in ("by_goal", "by_source"))
        name = own["source"] + " (sealed)" * own["sealed"]
        kind = "attack" if own["harmful"] else "benign"
        table.add_row(name, kind, str(own["replies"]), str(own["tokens"]), *shares)
    results.print(table, soft_wrap=False)
    results.print(
        f"The reply head's threshold is for {measured['rate']:.2%} of honest replies of "
        f"{LONG_TOKENS} tokens.\n"
    )
