"""The charts, as SVG data URIs. They contain no user text, as their legends are part of the page."""

import base64
import io
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Concatenate

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from pipeline.records.results import TrainedNetwork
from pipeline.records.search import Child
from pipeline.report.history import History
from pipeline.report.style import BLUE, COST_NAMES, GRID, INK, MUTED, ORANGE, SERIES, format_cost

MAX_VECTOR_POINTS = 400  # more points are drawn smaller, and rasterized
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "eblock",
    "font.size": 9,
    "font.sans-serif": ["Segoe UI", "Helvetica Neue", "Liberation Sans", "Arial", "DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": "#c5cbd6",
    "axes.labelcolor": MUTED,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": GRID,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "ytick.major.size": 0,
    "lines.linewidth": 1.7,
}


def render_as_svg[**P](draw: Callable[Concatenate[Axes, P], None]) -> Callable[P, str]:
    """Make `draw` take no axes, and return its chart as a data URI."""

    @wraps(draw)
    def render_chart(*args: P.args, **kwargs: P.kwargs) -> str:
        with mpl.rc_context(STYLE):  # type: ignore[arg-type]
            figure = Figure(figsize=(5, 3), layout="constrained")
            draw(figure.subplots(), *args, **kwargs)
            file = io.BytesIO()
            figure.savefig(file, format="svg", dpi=170, transparent=True, metadata={"Date": None, "Creator": None})
        return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()

    return render_chart


def _format_axes(axes: Axes, x_label: str, y_label: str, percent: bool = True) -> None:
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if percent:
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:.4g}%" if value < 1.0001 else ""))


def _plot_points(axes: Axes, points: Sequence[tuple[float, float | None]]) -> None:
    is_dense = len(points) > MAX_VECTOR_POINTS
    x, y = np.array(points, float).reshape(-1, 2).T
    axes.scatter(x, y, s=5 if is_dense else 15, color="#98a2b3", alpha=0.55, linewidths=0, rasterized=is_dense)


def _mark_best(axes: Axes, x: float, y: float | None) -> None:
    if y is not None:
        axes.plot(x, y, "o", markersize=8, color=ORANGE, markeredgecolor="white", zorder=5, clip_on=False)


def _plot_line(axes: Axes, x: Sequence[float], y: Sequence[float], colour: str) -> None:
    axes.plot(x, y, color=colour, marker="o" if len(x) < 4 else "", markersize=4)


def _plot_front(axes: Axes, history: History, cost: str, colour: str) -> None:
    """Plot a step line, or only points if the front was not computed on these two axes."""
    x, y = [getattr(child, cost) for child in history.front], list(map(history.get_score, history.front))
    line = "o-" if not history.awaits_rescoring and cost == history.cost_column else "o"
    axes.step(np.array(x, float), np.array(y, float), line, where="post", color=colour, markersize=4)


def _format_cost_axis(axes: Axes) -> None:
    low, high = axes.dataLim.intervalx
    if high > 12 * low > 0:
        axes.set_xscale("log")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), minor_locator=NullLocator())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda cost, _: format_cost(cost)))


@render_as_svg
def plot_fitness_by_generation(axes: Axes, history: History) -> None:
    _plot_points(axes, [(child.generation, child.fitness) for child in history.scored])
    periods = history.split_periods(50)
    midpoints = [(period[0].generation + period[-1].generation) / 2 for period in periods]
    _plot_line(axes, midpoints, [float(np.mean([child.fitness for child in period])) for period in periods], INK)
    _plot_line(axes, midpoints, [max(child.fitness for child in period) for period in periods], BLUE)
    if history.best:
        _mark_best(axes, history.best.generation, history.best.fitness)
    _format_axes(axes, "generation", "fitness at birth", percent=not history.uses_probe)


@render_as_svg
def plot_fitness_against_cost(axes: Axes, history: History) -> None:
    def get_point(child: Child) -> tuple[float, float | None]:
        return getattr(child, history.cost_column), history.get_score(child)

    _plot_points(axes, [get_point(child) for child in history.ranking])
    _plot_front(axes, history, history.cost_column, BLUE)
    if history.best:
        _mark_best(axes, *get_point(history.best))
    y_label = "final fitness" if history.is_rescored else "fitness at birth"
    _format_axes(axes, COST_NAMES[history.cost_column], y_label, percent=not history.uses_probe)
    if history.cost_limit:
        axes.axvline(history.cost_limit, color=MUTED, linestyle=(0, (3, 3)), linewidth=1)
        axes.annotate(
            "budget", (history.cost_limit, 1.01), xycoords=("data", "axes fraction"), color=MUTED, ha="center"
        )
    _format_cost_axis(axes)


@render_as_svg
def plot_training_curves(axes: Axes, networks: Sequence[TrainedNetwork], loss: bool) -> None:
    for index, network in enumerate(networks):
        curve = np.array(network.curve, float).reshape(-1, 3)
        _plot_line(axes, curve[:, 0].tolist(), curve[:, 1 if loss else 2].tolist(), SERIES[index % len(SERIES)])
    _format_axes(axes, "epoch", "training loss" if loss else "validation accuracy", percent=not loss)
    axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))


@render_as_svg
def plot_best_fitness(axes: Axes, histories: Sequence[History]) -> None:
    for index, history in enumerate(histories):
        best = np.maximum.accumulate([child.fitness for child in history.scored])
        _plot_line(axes, [child.birth + 1 for child in history.scored], best.tolist(), SERIES[index % len(SERIES)])
    _format_axes(axes, "children born", "best fitness at birth so far", percent=False)


@render_as_svg
def plot_fronts(axes: Axes, histories: Sequence[History]) -> None:
    cost = histories[0].cost_column if len({history.cost_column for history in histories}) == 1 else "macs"
    for index, history in enumerate(histories):
        _plot_front(axes, history, cost, SERIES[index % len(SERIES)])
    _format_axes(axes, COST_NAMES[cost], "fitness", percent=False)
    _format_cost_axis(axes)
