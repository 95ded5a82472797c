"""`treadle rate`: the learning rate finder, which tries rising learning rates."""

from pathlib import Path

from treadle._commands import head_start, training
from treadle._commands.config import Config
from treadle._commands.console import say
from treadle._commands.trainer_setup import make_loader
from treadle._logging.terminal import text_table
from treadle._report import blocks
from treadle._report.chart_images import save_chart
from treadle._run.text import format_number

_TABLE_ROWS = 12


def find_learning_rate(config: Config, steps: int, out: Path | None) -> None:
    """Print the loss by the learning rate, and suggest one. `out` gets a chart of it."""
    prepared = training.prepare(config, None)
    train = prepared.datasets["train"]
    head_start.fit_head(prepared.job, prepared.model, train, head_start.SAMPLES_FOR_A_TRIAL)
    trainer = training.make_trainer_at_start(prepared)
    result = trainer.find_rate(make_loader(prepared.job, train, training=True), steps=steps)
    points = list(zip(result.rates, result.losses, strict=True))
    stride = max(len(points) // _TABLE_ROWS, 1)
    shown_points = reversed(points[::-stride])  # counted from the end, so that the last one is shown
    rows = [[f"{learning_rate:.2g}", format_number(loss)] for learning_rate, loss in shown_points]
    say(f"\n{text_table(['lr', 'loss'], rows)}\n\nTry lr={result.rate:g}, a tenth of where the loss was lowest.")
    if out and trainer.is_main:
        chart = blocks.chart("loss", "learning rate", [blocks.series("loss", points, 0)])
        save_chart(chart or {}, out, is_log=True)
