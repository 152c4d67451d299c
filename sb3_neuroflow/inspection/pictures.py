"""Matplotlib figures of the inspection data."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from sb3_neuroflow import extras

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from xarray import Dataset

_MOST_LABELS = 16
_MOST_LINES = 8


def _figure(height: float) -> Figure:
    return extras.require("matplotlib.figure", "plots").Figure((9, height), layout="constrained")


def wiring(data: Dataset) -> Figure:
    """Each layer's weights as a matrix, from ``inspection.wiring``."""
    panels = {"input → inter": data["input_to_inter"]}
    for name in ("inter_to_command", "command_to_command"):
        panels |= {f"{name.replace('_to_', ' → ')}\n{gate}": data[name].sel(gate=gate) for gate in data["gate"].values}
    panels |= {str(name).replace("_to_", " → "): data[name] for name in list(data.data_vars)[3:]}
    titles, gates = list(panels), data.sizes["gate"]
    rows = [titles[:1], titles[1 : 1 + gates], titles[1 + gates : 1 + 2 * gates], titles[1 + 2 * gates :]]
    limit = np.quantile(np.concatenate([np.abs(x.values[x.values != 0]) for x in panels.values()]), 0.99)
    colours = extras.require("matplotlib", "plots").colormaps["coolwarm"].with_extremes(bad="white")
    figure = _figure(10)
    figure.suptitle("Weights from each row to each column; white is unwired")
    for strip, row in zip(figure.subfigures(4, 1, False, height_ratios=[2, 3, 2.4, 3])[:, 0], rows, strict=True):
        for axes, title in zip(strip.subplots(1, len(row), squeeze=False)[0], row, strict=True):
            weights = np.ma.masked_equal(panels[title].values, 0)
            image = axes.imshow(weights, cmap=colours, vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest")
            axes.set_title(title, fontsize=10)
            for axis in (axes.xaxis, axes.yaxis):
                axis.get_major_locator().set_params(integer=True)
            if row is rows[0]:
                strip.colorbar(image, label="weight")
                if data.sizes["input"] <= _MOST_LABELS:
                    axes.set_yticks(range(data.sizes["input"]), data["input"].values, parse_math=False)
    return figure


def _lines(axes: Axes, values: np.ndarray, names: Iterable[str], label: str) -> None:
    lines = [axes.plot(column, drawstyle="steps-mid", linewidth=1.2)[0] for column in values.T[:_MOST_LINES]]
    axes.set_ylabel(label if values.shape[1] <= _MOST_LINES else f"{label}\n(first {_MOST_LINES})")
    if lines:
        legend = axes.legend(lines, list(names)[:_MOST_LINES], loc="center left", bbox_to_anchor=(1, 0.5), fontsize=8)
        for text in legend.get_texts():
            text.set_parse_math(False)


def activity(data: Dataset) -> Figure:
    """The command neurons' activity and time constants beside observations and actions, from ``inspection.episode``."""
    figure = _figure(8)
    seen, acted, active, timed = figure.subplots(4, 1, sharex=True, height_ratios=[1.2, 1, 2, 2])
    source = data["observation"] if data.sizes["entry"] else data["features"]
    _lines(seen, source.values, source[source.dims[1]].values, "observation")
    _lines(acted, data["action"].values, data["action_entry"].values, "action")
    style = dict(aspect="auto", interpolation="nearest", origin="lower")
    figure.colorbar(active.imshow(data["activity"].T, cmap="coolwarm", vmin=-1, vmax=1, **style), label="activity")
    constants = data["time_constant"].T.clip(0.1, 1000)
    figure.colorbar(timed.imshow(constants, norm="log", **style), label="time constant")
    active.set_ylabel("command neuron")
    timed.set(xlabel="step", ylabel="command neuron")
    return figure


def influence(data: Dataset) -> Figure:
    """How much each past observation sways each action, from ``inspection.episode``."""
    figure, sway = _figure(4.2), data["influence"].values
    matrix, by_age = figure.subplots(1, 2, width_ratios=[1.3, 1])
    top = max(np.nanmax(sway), 1e-6)
    image = matrix.imshow(
        sway.T.clip(top / 1000), norm="log", vmin=top / 1000, vmax=top, origin="lower", interpolation="nearest"
    )
    figure.colorbar(image, label="change in the action")
    matrix.set(xlabel="step of the action", ylabel="step of the hidden observation", title="Influence")
    ages = range(min(len(sway), 30))
    by_age.bar(ages, [np.diagonal(sway, -age).mean() for age in ages])
    by_age.set(xlabel="age of the observation, in steps", ylabel="mean change in the action", title="By age")
    return figure
