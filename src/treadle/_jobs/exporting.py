"""`treadle export`."""

import json
from pathlib import Path

import torch

from treadle._export import Session, to_onnx
from treadle._jobs import parts
from treadle._jobs.config import Config
from treadle._jobs.stored import StoredRun
from treadle._latency import latencies
from treadle._recipes.shipping import Shipped
from treadle._run.files import write_file
from treadle._run.text import amount


def export(run: StoredRun, config: Config, out: Path) -> None:
    job = parts.job_for(run, config)
    (model, which), interface = parts.best_model(run, job), job.interface()
    parts.say(f"Exporting the {which}.")
    shipped, about = Shipped(model, interface), {"recipe": config.recipe, **interface.about()}
    shapes = [own.shape for own in interface.inputs.values()]
    metadata = {key: json.dumps(value) for key, value in about.items()}
    content = to_onnx(shipped, interface.examples(2, larger_by=1), shapes, list(interface.outputs), metadata)
    session, one = Session(content), interface.examples(1)
    checks = [session.differences(shipped, inputs) for inputs in (one, interface.examples(3, larger_by=2))]
    with torch.no_grad():
        exported, original = latencies([lambda: session(one), lambda: shipped(*one.values())])
    write_file(out, content, durable=True)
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
