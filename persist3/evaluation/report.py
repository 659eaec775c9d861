"""Writes an evaluation's results as JSON and as one self-contained page. Neither holds a prompt."""

from pathlib import Path

import jinja2
import orjson

from persist3.evaluation import scenarios
from persist3.evaluation.first_prompts import MTK
from persist3.evaluation.plan import PLACEMENTS
from persist3.evaluation.plots import draw_plots
from persist3.evaluation.run import Results
from persist3.evaluation.stack_fit import DEFAULT, PAPER
from service.files import write_atomically


def write_report(results: Results, folder: Path) -> None:
    write_atomically(folder / "results.json", orjson.dumps(results, option=orjson.OPT_INDENT_2))
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("persist3.evaluation"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["percent"] = percent
    pages.globals.update(scenarios=scenarios, placements=PLACEMENTS)
    pages.globals.update(DEFAULT=DEFAULT, PAPER=PAPER, MTK=MTK)
    page = pages.get_template("report.html").render(results=results, plots=draw_plots(results))
    write_atomically(folder / "report.html", page.encode())


def percent(share: float) -> str:
    """With more digits for a small share, so that none but zero reads as zero."""
    return f"{100 * share:.2g}%" if share < 0.01 else f"{share:.1%}"
