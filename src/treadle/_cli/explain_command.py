"""The command `explain`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from treadle._cli.arguments import Run, open_to_use
from treadle._cli.launch import relaunch_if_distributed
from treadle._run.files import require_local
from treadle.errors import SettingError

app = typer.Typer()


@app.command()
def explain(
    run: Run,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="INPUT", help="Files or folders. With none: the importance of each variable."),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FOLDER", help="By default RUN/explanations.")] = None,
    class_name: Annotated[
        str | None, typer.Option("--class", metavar="NAME", help="The class to explain. By default the predicted one.")
    ] = None,
    grid: Annotated[
        int | None, typer.Option(metavar="N", min=2, max=32, help="A heat map's cells along a side. By default 7.")
    ] = None,
    subjects: Annotated[
        list[str] | None, typer.Option("--subject", metavar="NAME", help="Only this subject. It may be repeated.")
    ] = None,
    split: Annotated[
        Literal["train", "val", "test"] | None, typer.Option(help="For the importance. By default test, or else val.")
    ] = None,
) -> None:
    """Show why: heat maps of images, or for time series the variables' importance and the risk over time."""
    require_local(out, "--out")
    inputs, stored, config = open_to_use(run, arguments)
    if inputs and split:
        raise SettingError(
            "--split is for the variables' importance, which takes no INPUT. Give other data as data=PATH."
        )
    relaunch_if_distributed(config)
    from treadle._commands import explaining
    from treadle._recipes.core.explainer import ExplainOptions

    options = ExplainOptions(class_name, grid, tuple(subjects or ()))
    if inputs:
        explaining.explain_inputs(stored, config, inputs, out, options)
    else:
        explaining.explain_model(stored, config, split, out, options)
