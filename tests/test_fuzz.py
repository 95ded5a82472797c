"""Whatever a file holds, reading it ends in a result or in a `TreadleError` that names it.

For a longer search, and one that is not seeded: `FUZZ_EXAMPLES=5000 pytest tests/test_fuzz.py`.
"""

import csv
import gzip
import io
import json
import math
import os
import shutil
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import scipy.io
import shapely
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import tiny
from support.maps import noise, write_layer, write_raster
from support.paths import STORED
from support.scenes import save

import treadle
from treadle import _codec, callbacks, metrics
from treadle._checkpoint import store, tensorfile
from treadle._checkpoint.manifest import encode_manifest
from treadle._checkpoint.sources import read_weights
from treadle._checkpoint.widths import load_pruned_weights
from treadle._commands import config, reporting
from treadle._commands.best_weights import describe_weights
from treadle._commands.stored import StoredRun
from treadle._commands.sweeping import Sweep
from treadle._formats import tables
from treadle._formats.coordinates import Coordinates
from treadle._formats.unpacking import read_mat
from treadle._recipes.core.decisions.calibration import Calibration
from treadle._recipes.core.decisions.choosing import choose_rule
from treadle._report.curves import Envelope, StepCurves
from treadle._run.metadata import RunMetadata
from treadle.errors import TreadleError
from treadle.recipes import ClassTask, DecisionSettings
from treadle.vision.annotations import read_annotations
from treadle.vision.maps import read_place

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))
fuzzed = settings(max_examples=EXAMPLES or 40, derandomize=not EXAMPLES, suppress_health_check=list(HealthCheck))

ODD = [None, True, 0, -1, 3, 2**63, 10**400, 0.5, -1e308, math.inf, math.nan, "", "x", "../x", "/x", "\0", "\ud800"]
ODD += [[], [[]], [1], ["x"], [None], [[1, "x"], [2]], {}, {"x": 1}, {"x": {}}, {"x": []}, {"x": [{}]}]
TEXT = st.text(st.characters(exclude_categories=()), max_size=6)
JSON = st.recursive(
    st.sampled_from(ODD) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)
EDITS = st.lists(
    st.tuples(st.randoms(use_true_random=True), st.sampled_from([..., *ODD]) | JSON), min_size=1, max_size=2
)
SPLICES = st.lists(
    st.tuples(
        st.floats(0, 1),
        st.integers(0, 8),
        st.binary(max_size=4) | st.sampled_from([b"\n", b",", b'"', b"-", b"e999", b"9" * 400, b"[" * 2000]),
    ),
    min_size=1,
    max_size=3,
)


def places(tree):
    """Yield each container of a tree of dicts and lists, with each of its keys."""
    if not isinstance(tree, dict | list):
        return
    keys = tree if isinstance(tree, dict) else range(len(tree))
    for key in keys:
        yield tree, key
        yield from places(tree[key])


def edited(tree, edits):
    """A copy with some of its parts replaced, or for `...` removed."""
    holder = [json.loads(json.dumps(tree))]
    for rng, value in edits:
        parent, key = rng.choice(list(places(holder)))
        if value is not ...:
            parent[key] = json.loads(json.dumps(value))
        elif parent is not holder:
            del parent[key]
    return holder[0]


def spliced(content, splices):
    for share, length, new in splices:
        start = int(share * len(content))
        content = content[:start] + new + content[start + length :]
    return content


@contextmanager
def named_if_refused(*names):
    try:
        yield
    except TreadleError as error:
        assert any(str(name) in str(error) for name in names)


@contextmanager
def holding(path, content):
    before = path.read_bytes()
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    try:
        yield
    finally:
        path.write_bytes(before)


KEYS = st.integers() | TEXT | st.none() | st.sampled_from(["__metadata__", _codec.TREE, ("a", 1)])
DTYPES = arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.floating_dtypes() | arrays.datetime64_dtypes()
ARRAYS = arrays.arrays(DTYPES | arrays.unicode_string_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=2))
TENSORS = arrays.arrays(
    st.sampled_from(["f4", "i8", "c8", "c16"]), arrays.array_shapes(min_dims=0, min_side=0, max_side=2)
)
STATES = st.recursive(
    KEYS
    | st.floats()
    | ARRAYS
    | ARRAYS.filter(np.size).map(lambda array: array.flat[0])
    | TENSORS.map(torch.from_numpy),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3).flatmap(lambda items: st.sampled_from([items, tuple(items), deque(items, 5)])),
        st.dictionaries(KEYS, inner, max_size=3).flatmap(lambda items: st.sampled_from([items, OrderedDict(items)])),
    ),
    max_leaves=5,
)
COMPLEX = torch.tensor([1 + 2j])


@pytest.mark.slow
@fuzzed
@given(STATES)
@example({"\udc80": torch.ones(1), _codec.TREE: torch.ones(2), "empty": np.str_("")})
@example([COMPLEX, COMPLEX.conj(), COMPLEX.imag, COMPLEX.conj().imag])
def test_any_state_comes_back_from_a_file(state):
    tensorfile.write(Path("state"), state)
    assert repr(tensorfile.read(Path("state"))) == repr(state)


EVERY_KIND = {
    "weight": torch.ones(3, 4),
    "bias": torch.ones(3),
    "plain": [(1, math.inf), {2}, Counter("a"), defaultdict(list, a=[]), deque([1], 2), Path("a"), b"a"],
    "torch": [torch.eye(2).to_sparse(), COMPLEX.cdouble(), torch.int8, torch.device("cpu"), torch.Size([1])],
    "numpy": [np.arange(2.0), np.str_("a"), np.random.default_rng(0), np.random.Generator(np.random.Philox(0))],
}


def write_tree(tree, tensors):
    blocks = {name: tensorfile.TensorBytes.from_tensor(name, tensor.contiguous()) for name, tensor in tensors.items()}
    with Path("a.safetensors").open("wb") as file:
        tensorfile.Snapshot(tree, blocks).write(file)


def load_narrow():
    with named_if_refused("a.safetensors"):
        load_pruned_weights(torch.nn.Linear(5, 3), read_weights("a.safetensors", None), "a.safetensors")


@pytest.mark.slow
@fuzzed
@given(EDITS, JSON, SPLICES)
def test_a_tensor_file_with_any_tree_or_any_bytes(edits, other, splices):
    tree, tensors = _codec.encode(EVERY_KIND)
    for version in (edited(tree, edits), other):
        write_tree(version, tensors)
        load_narrow()
    write_tree(tree, tensors)
    Path("a.safetensors").write_bytes(spliced(Path("a.safetensors").read_bytes(), splices))
    load_narrow()


def generator(generator_name, *key):
    state = generator_name(0).state
    (state["state"] if key[1:] else state)[key[-1]] = -(10**9)
    tree, tensors = _codec.encode(state)
    return {"Generator": tree}, tensors


ENDLESS = {"t": torch.empty(10**12, 0)}
ARRAY = {"ndarray": ["|u1", [1], {"tensor": "t"}]}


@pytest.mark.parametrize(
    ("tree", "tensors", "message"),
    [
        ({"dict": [["a", {"tuple": {"tensor": "t"}}]]}, ENDLESS, "/a holds no sound 'tuple'"),
        ({"dict": [{"tensor": "t"}]}, ENDLESS, "no sound 'dict'"),
        ({"deque": [None, {"tensor": "t"}]}, ENDLESS, "no sound 'deque'"),
        ([ARRAY, ARRAY], {"t": torch.ones(1, dtype=torch.uint8)}, "no sound 'ndarray'"),
        ({"ndarray": ["O", [1], {"tensor": "t"}]}, {"t": torch.ones(1, dtype=torch.int64)}, "no sound 'ndarray'"),
        ({"os.getcwd": []}, {}, "no sound 'os.getcwd'"),
        (*generator(np.random.MT19937, "state", "pos"), "no sound 'Generator'"),
        (*generator(np.random.Philox, "buffer_pos"), "no sound 'Generator'"),
        (json.loads("[" * 300 + "]" * 300), {}, "nested over 64 levels"),
    ],
)
def test_a_tree_cannot_fill_the_memory_or_read_outside_it(tree, tensors, message):
    write_tree(tree, tensors)
    with pytest.raises(TreadleError, match=rf"a\.safetensors.*{message}"):
        tensorfile.read(Path("a.safetensors"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run with every file that a report reads."""
    path = tmp_path_factory.mktemp("fuzz") / "run"
    scored = {"confusion": metrics.ConfusionMatrix([*"xyz"]), "f1": metrics.F1(3)}
    trainer = tiny.trainer(tiny.network(), run_dir=path, metrics=scored, callbacks=[callbacks.Sparsity()])
    trainer.fit(tiny.loader(), tiny.loader(), epochs=2)
    scores = {"f1": 0.5, "f1_low": 0.4, "f1_high": 0.6, "f1/x": 0.1, "samples": 4, "confusion": [[1, 2], [0, 1]]}
    costs = {"f1": 0.5, "parameters": 9, "flops": 9, "bytes": 9, "latency_s": 0.1}
    envelope = Envelope(2)
    lines = (path / "steps.jsonl").read_bytes().splitlines(keepends=True)
    for step, line in enumerate(lines[:4], 1):
        envelope.add(step, {"loss": json.loads(line)["loss"]}, len(b"".join(lines[:step])))
    for name, content in {
        "scores": {"split": "val", "weights": "best", "headline": ["f1"], "scores": scores, "trivial": {"f1": 0.1}},
        "slim": {"before": costs, "after": costs},
        "curves": {"width": 2, "buckets": [bucket.to_list() for bucket in envelope.buckets]},
    }.items():
        (path / f"{name}.json").write_text(json.dumps(content))
    assert StepCurves(path).envelope.width == 2
    shutil.copytree(path, path.with_name("other"))
    return path


def look_at(folder, name):
    with named_if_refused(name):
        reporting.report([folder], Path("one.html"), None, "png")
        reporting.report([folder.parent], Path("all.html"), None, "png")
        for form in ("table", "csv"):
            reporting.list_runs([folder], form)


@pytest.mark.slow
@fuzzed
@given(st.sampled_from(["run", "scores", "slim", "curves", "hardest", "histograms", "matrices"]), EDITS, st.booleans())
def test_a_report_of_any_json_files(folder, name, edits, has_ended):
    record = tiny.record(folder) | ({} if has_ended or name in ("scores", "slim") else {"status": "running"})
    path = folder / f"{name}.json"
    with holding(folder / "run.json", record), holding(path, edited(json.loads(path.read_bytes()), edits)):
        look_at(folder, path)


@pytest.mark.slow
@fuzzed
@given(st.sampled_from(["steps.jsonl", "timing.jsonl", "history.csv", "run.json"]), SPLICES, EDITS)
def test_a_report_of_any_logs(folder, name, splices, edits):
    content = (folder / name).read_bytes()
    if name.endswith("jsonl"):
        *lines, last = content.splitlines(keepends=True)
        content = b"".join([*lines, json.dumps(edited(json.loads(last), edits)).encode(), b"\n"])
    with holding(folder / name, spliced(content, splices[1:])):
        look_at(folder, folder / name)


@pytest.mark.slow
@fuzzed
@given(st.lists(st.integers(-2, 2) | st.integers(), max_size=40))
@example([0, 1] * 20)
def test_steps_in_any_order_are_thinned(steps):
    envelope = Envelope(max_buckets=8)
    for step in steps:
        envelope.add(step, {"loss": 1.0})
    assert len(envelope.buckets) <= 8


@pytest.mark.slow
@fuzzed
@given(EDITS)
def test_any_record_of_the_command(edits):
    record = tiny.record(STORED / "classify") | {"settings": {}}
    Path("run.json").write_text(json.dumps(edited(record, edits)))
    with named_if_refused("run.json", "made by a script", "no recipe"):
        RunMetadata(Path()).begin(0, {}, [])
        StoredRun.open(Path())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Falling back")
@fuzzed
@given(EDITS)
def test_any_manifest_with_a_sound_seal(folder, edits):
    path = tiny.checkpoints(folder)[-1] / "manifest.json"
    manifest = edited(store.Checkpoint.verified(path.parent).manifest, edits)
    with holding(path, encode_manifest(manifest) if isinstance(manifest, dict) else manifest), named_if_refused(folder):
        describe_weights(folder)
        for label in ("best", "last", path.parent):
            read_weights(label, folder)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*has no say")
@fuzzed
@given(EDITS)
def test_any_sweep_file(edits):
    trial = {"recipe": "classify", "data": "digits", "settings": {"lr": 0.1, "milestones": [0.5], "wandb": None}}
    Path("sweep.json").write_text(json.dumps(edited({"keys": ["lr"], "trials": [trial]}, edits)))
    with named_if_refused("sweep.json"):
        sweep = Sweep.find(Path())
        assert all(
            {*sweep.keys} <= {"data", *trial_config.settings.model_dump()}
            for trial_config in sweep.configs({}).values()
        )


@pytest.mark.slow
@fuzzed
@given(st.lists(st.sampled_from([*"019.,-e[]", "..", "9" * 30, "1e999"]), max_size=6), st.sampled_from([None, 2]))
@example(["0..", "9" * 30], None)
def test_any_values_to_sweep_over(pieces, draws):
    with named_if_refused("--over", "--random", "seed"):
        Sweep.planned("classify", "digits", {}, ["seed=" + "".join(pieces)], draws)


CELLS = st.text(st.sampled_from('a1é,;"\n '), max_size=4).map(lambda text: f"x{text}x")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*read as Windows-1252")
@fuzzed
@given(
    st.lists(st.lists(CELLS, min_size=3, max_size=3), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.integers(1, 20),
)
def test_a_table_comes_back_in_any_dress_wherever_its_blocks_end(monkeypatch, rows, delimiter, end, encoding, block):
    monkeypatch.setattr(tables, "_BLOCK", block)
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
    Path("a.csv").write_bytes(f"sep={delimiter}\n{text.getvalue()}".replace("\n", end).encode(encoding))
    rows_read = tables.read_rows(Path("a.csv"))
    assert [row.cells for row in rows_read] == rows
    assert rows_read[-1].line == 1 + len(rows) + "".join(cell for row in rows[:-1] for cell in row).count("\n")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*read as Windows-1252")
@fuzzed
@given(st.sampled_from([b'a,b\n1,"2,5"\n', b'sep=;\r\na;b\r\n1e3;""\r\n', "a\tb\n1\t2".encode("utf-16")]), SPLICES)
@example(b"\r" * 300_000, [])
@example(b"1" * 100_000 + b"x", [])
@example(b"1e999", [])
def test_a_table_of_any_bytes(content, splices):
    (path := Path("a.csv")).write_bytes(spliced(content, splices))
    with named_if_refused(path):
        cells = Coordinates(path, rows := tables.read_rows(path))
        for row in reversed(rows):
            assert not math.isinf(cells.at(row, 0))


def workbook_members():
    book = openpyxl.Workbook()
    for row in (["file", "label"], ["a.png", 1.5], ["b.png", True]):
        book.active.append(row)
    book.save(content := io.BytesIO())
    with zipfile.ZipFile(content) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*read as Windows-1252")
@fuzzed
@given(st.sampled_from(["xl/worksheets/sheet1.xml", "xl/workbook.xml", "xl/styles.xml"]), SPLICES)
def test_a_workbook_a_packed_table_or_a_mat_file_of_any_bytes(member, splices):
    with zipfile.ZipFile("a.xlsx", "w") as archive:
        for name, content in workbook_members().items():
            archive.writestr(name, spliced(content, splices) if name == member else content)
    Path("b.xlsx").write_bytes(spliced(Path("a.xlsx").read_bytes(), splices))
    Path("a.csv.gz").write_bytes(spliced(gzip.compress(b"a,b\n1,2\n", mtime=0), splices))
    for name in ("a.xlsx", "b.xlsx", "a.csv.gz"):
        with named_if_refused(name):
            tables.read_rows(Path(name))
    scipy.io.savemat("a.mat", {"joints": np.ones((2, 3))}, do_compression=True)
    with holding(Path("a.mat"), spliced(Path("a.mat").read_bytes(), splices)), named_if_refused("a.mat"):
        read_mat(Path("a.mat"), "joints")


@pytest.fixture(scope="module")
def maps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("maps")
    for suffix in (".shp", ".gpkg", ".geojson"):
        write_layer(folder / f"a{suffix}", [shapely.box(2, 2, 9, 9), shapely.box(20, 9, 30, 20)], label=["a", "b"])
    write_raster(folder / "a.tif", noise(size=(4, 3)))
    save(folder / "a.png", noise())
    (folder / "a.pgw").write_text("10\n0\n0\n-10\n500005\n3999995\n")
    return folder


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*read as Windows-1252")
@pytest.mark.parametrize("suffix", [".shp", ".shx", ".dbf", ".prj", ".gpkg", ".geojson", ".tif", ".pgw"])
@settings(fuzzed, max_examples=EXAMPLES or 10)
@given(SPLICES)
def test_a_layer_or_a_place_on_a_map_of_any_bytes(maps, suffix, splices):
    path = maps / f"a{suffix}"
    with holding(path, spliced(path.read_bytes(), splices)), named_if_refused(maps / "a."):
        place = read_place(maps / ("a.png" if suffix == ".pgw" else "a.tif"))
        for layer in read_annotations(path if suffix in (".gpkg", ".geojson") else maps / "a.shp"):
            for polygon in layer.on_raster(place).values() if place else ():
                polygon.patch(place.size)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    """That of a run in a store."""
    path = tmp_path_factory.mktemp("store") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TREADLE_WORK_DIR", str(path.with_name("work")))
        tiny.trainer(tiny.network(), run_dir=path.as_uri()).fit(tiny.loader(), tiny.loader(), epochs=1)
    return max(path.glob("treadle-store/state/*.index"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::treadle.errors.TreadleWarning")
@fuzzed
@given(EDITS)
def test_any_index_of_a_store(index, edits):
    url = index.parents[2].as_uri()
    with holding(index, edited(json.loads(index.read_bytes()), edits)), named_if_refused(url):
        treadle.load(url, tiny.network())


@pytest.mark.slow
@fuzzed
@given(EDITS, st.sampled_from([{}, {"target_recall": 0.5}, {"target_precision": 0.5}]), st.booleans())
def test_any_stored_calibration(edits, target, is_multilabel):
    task = ClassTask(["a", "b"], [0.8, 0.2], multilabel=is_multilabel)
    logits = torch.arange(20.0).view(10, 2).sin()
    stored = asdict(Calibration.fit(logits, (logits > 0).long() if is_multilabel else logits.argmax(1), task))
    if calibration := Calibration.parse(edited(stored, edits), task):
        with named_if_refused(*target):
            choose_rule(task, DecisionSettings(**target), calibration)
        assert calibration.probabilities(logits).isfinite().all()


YAML = [*"[]{}:,-?&*!|>'\"#%\n ", "a", "1", "~", "=", "<<", ": ", "- ", "&a ", "*a", "1e999", "0x", "2020-13-01"]
VALUES = st.lists(st.sampled_from(YAML), max_size=5).map("".join)


@pytest.mark.slow
@fuzzed
@given(st.sampled_from(["lr", "milestones", "model", "recipe", "checkpoint_every", "flip", "data"]), VALUES)
@example("lr", "!!bool a")
@example("lr", '"\\U99999999"')
@example("lr", "0x" + "9" * 5000)
@example("data", "~nobody-has-this-name")
def test_any_settings(key, value):
    Path("a.yaml").write_text(f"{key}: {value}\n" + "recipe: classify" * (key != "recipe"))
    with named_if_refused("a.yaml", key, "no setting"):
        config.for_training("a.yaml", "data", {})
    with named_if_refused(key):
        config.for_training("classify", "data", config.split_arguments([f"{key}={value}"])[1])
