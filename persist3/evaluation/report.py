"""Writes an evaluation's results as JSON and as one self-contained page. Neither holds a prompt."""

from pathlib import Path

import jinja2
import orjson

from persist3.evaluation import scenarios, trial
from persist3.evaluation.plots import draw_plots
from persist3.evaluation.run import Results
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
    page = pages.get_template("report.html").render(
        results=results, plots=draw_plots(results), scenarios=scenarios, trial=trial
    )
    write_atomically(folder / "report.html", page.encode())


def percent(share: float) -> str:
    """With more digits for a small share, so that none but zero reads as zero."""
    return f"{100 * share:.2g}%" if share < 0.01 else f"{share:.1%}"
