"""`treadle export`."""

import json
from pathlib import Path

import torch

from treadle._commands import parts
from treadle._commands.config import Config
from treadle._commands.stored import StoredRun
from treadle._export.onnx_export import Session, to_onnx
from treadle._latency import latencies
from treadle._recipes.core.export_spec import ExportedModel, ExportSpec
from treadle._run.outputs import require_replaceable, write_output
from treadle._run.text import amount
from treadle.errors import RunError


def export(run: StoredRun, config: Config, out: Path) -> None:
    require_replaceable(out)
    job = parts.job_for(run, config)
    (model, which), interface = parts.best_model(run, job), job.export_spec()
    parts.say(f"Exporting the {which}.")
    shipped = ExportedModel(model, interface)
    try:
        content, session, checks = _checked(shipped, interface, config.recipe)
    except RunError:
        if "height" not in interface.usual:
            raise
        interface = interface.at_usual_size()
        content, session, checks = _checked(shipped, interface, config.recipe)
        parts.say("This model does not export with a free height and width, so the file takes one size.")
    about, one = interface.about(), interface.examples(1)
    with torch.no_grad():
        exported, original = latencies([lambda: session(one), lambda: shipped(*one.values())])
    write_output(out, content)
    for name, own in about["inputs"].items():
        parts.say(f"Input {name}: {own['type']} ({', '.join(map(str, own['shape']))}). {own['meaning']}")
    for name, meaning in interface.outputs.items():
        parts.say(f"Output {name}: {meaning}")
    differences = ", ".join(f"{name} {max(own[name] for own in checks):.1e}" for name in interface.outputs)
    parts.say(f"Largest difference from PyTorch, on batches of 1 and 3: {differences}.")
    parts.say(
        f"Latency for one sample of {' x '.join(map(str, max(one.values(), key=torch.numel).shape[1:]))}, on "
        f"{torch.get_num_threads()} CPU thread(s): {exported * 1000:.2f} ms in ONNX Runtime, {original * 1000:.2f} ms "
        f"in PyTorch.\nWrote {out} ({amount(len(content))}B)."
    )


def _checked(
    shipped: ExportedModel, interface: ExportSpec, recipe: str
) -> tuple[bytes, Session, list[dict[str, float]]]:
    shapes = [own.shape for own in interface.inputs.values()]
    metadata = {key: json.dumps(value) for key, value in {"recipe": recipe, **interface.about()}.items()}
    content = to_onnx(shipped, interface.examples(2, larger_by=1), shapes, list(interface.outputs), metadata)
    session, tries = Session(content), (interface.examples(1), interface.examples(3, larger_by=2))
    return content, session, [session.differences(shipped, inputs) for inputs in tries]
