"""`treadle rate` and `treadle replay`."""

from pathlib import Path

from treadle._commands import commands, parts
from treadle._commands.config import Config
from treadle._commands.stored import StoredRun
from treadle._data.feeds import replayed
from treadle._logging.terminal import text_table
from treadle._report import blocks
from treadle._report.figures import save_chart
from treadle._run.outputs import require_replaceable
from treadle._run.text import number
from treadle._vision.sheet import save_picture
from treadle.errors import SettingError


def find_rate(config: Config, steps: int, out: Path | None) -> None:
    job, sets, model = commands.begin(config, None)
    trainer = commands.trainer_for(job, model, config, [], None)
    test = trainer.find_rate(parts.loader(job, sets["train"], training=True), steps=steps)
    points = list(zip(test.rates, test.losses, strict=True))
    rows = [[f"{rate:.2g}", number(loss)] for rate, loss in points[:: -max(len(points) // 12, 1)][::-1]]
    parts.say(f"\n{text_table(['lr', 'loss'], rows)}\n\nTry lr={test.rate:g}, a tenth of where the loss was lowest.")
    if out and trainer.is_main:
        save_chart(blocks.chart("loss", "learning rate", [blocks.series("loss", points, 0)]) or {}, out, is_log=True)


def replay(run: StoredRun, config: Config, step: int, out: Path | None) -> None:
    out = out or run.folder / f"step-{step}.jpg"
    require_replaceable(out)
    job = parts.job_for(run, config)
    train = job.read(config.data)["train"]
    if job.facts.get("data") != run.facts.get("data"):
        raise SettingError(f"The files of {config.data} have changed, so its batches are no longer those of the run.")
    found = replayed(parts.loader(job, train, training=True), config.settings.seed, step)
    parts.say("\n".join([f"The {len(found.names)} samples of step {step:,}:", *(f"  {name}" for name in found.names)]))
    if sheet := job.monitoring.draw_batch(train, found.indices, found.batch):
        save_picture(sheet, out)
        parts.say(f"As the model gets them: {out}")
