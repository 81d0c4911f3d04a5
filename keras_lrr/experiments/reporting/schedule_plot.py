"""`schedule`: schedules as a user writes them in Python, drawn as one PNG."""

import ast
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_lrr import schedules
from keras_lrr.experiments.errors import ExperimentError, require_known
from keras_lrr.experiments.reporting import plots

_NAMES = ("StepDecay", "CosineAnnealing", "WarmupCosine")
_SAMPLES = 4000


def parse(text: str) -> Any:
    """Make the schedule that `text` spells. Nothing in it is run: arguments are plain values."""
    try:
        call = ast.parse(text.strip().removeprefix("keras_lrr."), mode="eval").body
        if not isinstance(call, ast.Call):
            raise ValueError
        arguments = list(map(ast.literal_eval, call.args))
        keywords = {str(word.arg): ast.literal_eval(word.value) for word in call.keywords}
    except (SyntaxError, ValueError):
        raise ExperimentError(
            "Write a schedule as in Python, in quotes and with plain numbers: "
            f'"CosineAnnealing(0.01, total_steps=5000)". Received: {text!r}'
        ) from None
    require_known("schedule", name := ast.unparse(call.func), _NAMES)
    try:
        return getattr(schedules, name)(*arguments, **keywords)
    except (TypeError, ValueError) as error:
        raise ExperimentError(f"{text}: {error}") from None


def _length(schedule: Any) -> int:
    """The run's steps, or for a schedule without an end, enough to show its pattern."""
    if isinstance(schedule, schedules.StepDecay):
        return schedule.warmup_steps + 4 * schedule.step_size
    return schedule.total_steps or round(schedule.warmup_steps + 5 * schedule.half_period_steps)


def draw(texts: Sequence[str], steps: int | None, path: Path) -> None:
    """Draw each schedule's rate over `steps`, by default the longest one's length."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ExperimentError(f"--out must end in .png, .svg or .pdf. Received: {path}")
    given = {text: parse(text) for text in texts}
    steps = steps or max(1, *map(_length, given.values()))
    if steps >= 2**31:
        raise ExperimentError(f"A schedule counts fewer than 2**31 steps. Received: {steps}")
    x = np.unique(np.linspace(0, steps - 1, _SAMPLES, dtype="int32"))
    figure = plots.new_figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for text, schedule in given.items():
        axes.plot(x, keras.ops.convert_to_numpy(schedule(x)), label=text)
    axes.set(xlabel="Step", ylabel="Learning rate", ylim=(0, None))
    axes.grid(visible=True, alpha=0.3)
    figure.legend(loc="outside upper center")
    path.parent.mkdir(parents=True, exist_ok=True)
    plots.save(figure, path, dpi=100)
