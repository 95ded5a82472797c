"""One job of the usual stack, in this process: `python benchmarks/_usual.py SCRIPT JOB SEED LOOP [STEPS]`.

SCRIPT has a function for each job, which builds a model and its loaders and hands them to the script's
`fit(model, loader, loss, epochs, lr, score, every)`. LOOP keeps that `fit`, or puts another trainer in its place with
the same optimizer and schedule. The last line printed is JSON: the test scores, or with STEPS a step's CPU seconds.
"""

import ast
import json
import random
import sys
import tempfile
import time
from pathlib import Path

import torch


def definitions(script):
    """The script's names, without the calls at its end that fix its seed and start it."""
    tree = ast.parse(script.read_text())
    tree.body = [node for node in tree.body if not isinstance(node, ast.Expr)]
    names = {"__file__": str(script)}
    exec(compile(tree, script, "exec"), names)
    return names


def adamw(model, lr, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0.01)
    return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=steps, pct_start=0.15)


def scored(model, score, epoch, epochs, every):
    if epoch % every == 0 or epoch == epochs:
        with torch.no_grad():
            model.eval()
            score()
            model.train()


def lightning(model, loader, loss, epochs, lr, score, every):
    import lightning as pl

    class Module(pl.LightningModule):
        def training_step(self, batch):
            return loss(*batch)

        def on_train_epoch_end(self):
            scored(model, score, self.current_epoch + 1, epochs, every)

        def configure_optimizers(self):
            optimizer, schedule = adamw(model, lr, epochs * len(loader))
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    module = Module()
    module.model = model
    pl.Trainer(accelerator="cpu", max_epochs=epochs, barebones=True).fit(module, loader)


def trainer(model, loader, loss, epochs, lr, score, every):
    import treadle

    optimizer, schedule = adamw(model, lr, epochs * len(loader))
    with tempfile.TemporaryDirectory() as folder:
        options = {"schedule": treadle.schedules.per_step(schedule), "run_dir": folder, "device": "cpu", "quiet": True}
        run = treadle.Trainer(model, optimizer, objective=lambda _, batch: loss(*batch), **options)
        for row in run.fit_epochs(loader, epochs=epochs):
            scored(model, score, row["epoch"], epochs, every)


def main(script, job, seed, loop, steps=None):
    names = definitions(Path(script))
    fit = {"plain": names["fit"], "lightning": lightning, "trainer": trainer}[loop]
    scores = {}
    starts = []

    def watched(model, loader, loss, epochs, lr, score, every):
        def timed(*batch):
            starts.append(time.process_time())
            if steps and len(starts) == int(steps) + 3:  # the first two warm up
                print(json.dumps({"step": (starts[-1] - starts[2]) / int(steps)}), flush=True)
                sys.exit()
            return loss(*batch)

        fit(model, loader, timed, epochs, lr, lambda: scores.update(score()) or scores, every)

    names["fit"] = watched
    torch.manual_seed(int(seed))
    random.seed(int(seed))
    names[job]()
    print(json.dumps(scores))


if __name__ == "__main__":
    main(*sys.argv[1:])
