"""The report's plots, each as a data URL of an SVG."""

import base64
import io
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from persist3.evaluation.fold import TITLES
from persist3.evaluation.intervals import Estimate
from persist3.evaluation.protocol import Protocol, Summary
from persist3.evaluation.run import Results

_WIDTH = 9.5
_BLUE, _ORANGE, _GREEN = "#2563a8", "#c9611b", "#3d8757"


def draw_plots(results: Results) -> dict[str, str]:
    style: dict[Any, Any] = {
        "text.parse_math": False,  # sources' names are text, whatever they hold
        "svg.fonttype": "none",
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.prop_cycle": f"cycler(color={[_BLUE, _ORANGE, _GREEN]})",
        "legend.frameon": False,
    }
    figures = {}
    with matplotlib.rc_context(style):
        if results.protocol:
            figures["monitors"] = _monitors(results.protocol)
            figures["separation"] = _separation(results.protocol)
        if results.sweeps:
            figures["sweeps"] = _sweeps(results.sweeps)
        return {name: _data_url(figure) for name, figure in figures.items()}


def _monitors(protocol: Protocol) -> Figure:
    figure = Figure((_WIDTH, 3.2), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (length, monitors) in zip(panels, protocol.monitors.items(), strict=True):
        _bars(axes, {name: summary.ku for name, summary in monitors.items()})
        axes.set_title(f"KU detection, {length} streams")
    return figure


def _separation(protocol: Protocol) -> Figure:
    figure = Figure((_WIDTH, 3.4), layout="constrained")
    axes = figure.subplots()
    detection = protocol.monitors["long"][TITLES["paper"]].ku.by_source
    axes.axvline(0, color="0.8")
    axes.scatter(list(protocol.separation.values()), [detection[s] for s in protocol.separation])
    axes.set(xlabel="Separation of the held-out source", ylabel="Persist-3's KU detection")
    axes.set_ylim(-0.05, 1.05)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _sweeps(sweeps: dict[str, dict[str, dict[str, Summary]]]) -> Figure:
    figure = Figure((_WIDTH, 5), layout="constrained")
    panels = figure.subplots(2, 2, sharey=True).flat
    for axes, (setting, monitors) in zip(panels, sweeps.items(), strict=True):
        for name, by_value in monitors.items():
            found = [summary.ku for summary in by_value.values()]
            axes.plot(list(by_value), [ku.value for ku in found], marker="o", label=name)
            lows, highs = [ku.low for ku in found], [ku.high for ku in found]
            axes.fill_between(list(by_value), lows, highs, alpha=0.1)
        axes.set(xlabel=setting, ylim=(0, 1.03), ylabel="KU detection")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend(ncols=3, loc="lower right")
    return figure


def _bars(axes: Axes, found: dict[str, Estimate]) -> None:
    values = [estimate.value for estimate in found.values()]
    below = [estimate.value - estimate.low for estimate in found.values()]
    above = [estimate.high - estimate.value for estimate in found.values()]
    axes.barh(list(found), values, xerr=[below, above], height=0.6, ecolor="0.25", alpha=0.75)
    axes.set(xlim=(0, 1.01), ylim=(len(found) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))


def _data_url(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Type")))
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
