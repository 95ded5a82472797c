"""`treadle summary`: a table of the layers of a recipe's model."""

from treadle._commands import training
from treadle._commands.config import Config
from treadle._commands.trainer_setup import make_loader


def print_summary(config: Config, depth: int) -> None:
    """Print the layers down to `depth`, with their output shapes and FLOPs on a batch of the training data."""
    prepared = training.prepare(config, None)
    trainer = training.make_trainer(prepared, [], None)
    trainer.summary(make_loader(prepared.job, prepared.datasets["train"], training=True), depth=depth)
