"""Tiny data sets of boxes in each format, and listing them."""

import json
from pathlib import Path
from types import SimpleNamespace

from PIL import Image

from treadle._builtin_recipes.detect.listing import list_scenes
from treadle._builtin_recipes.detect.settings import DetectSettings

SIZE = (200, 100)
BOUNDS = (20, 10, 60, 40)
YOLO_BOX = "0.2 0.25 0.2 0.3"
"""`BOUNDS` in an image of `SIZE`."""


def write(path, content=""):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return path


def images(*paths, size=SIZE, **options):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size).save(path, **options)


def yolo(*paths, text=f"0 {YOLO_BOX}"):
    """Write images, and their labels where Ultralytics looks for them."""
    images(*paths)
    for path in paths:
        write(Path(path.replace("/images/", "/labels/")).with_suffix(".txt"), text)


def voc_object(name="cat", corners=(21, 11, 60, 40), more=""):
    box = "".join(f"<{tag}>{edge}</{tag}>" for tag, edge in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True))
    return f"<object><name>{name}</name>{more}<bndbox>{box}</bndbox></object>"


def voc(path, *objects, name="stale.jpg", size=SIZE):
    sides = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return write(path, f"<annotation><filename>{name}</filename>{sides}{''.join(objects)}</annotation>")


def coco(path, entries, annotations=None, categories=((1, "cat"),), **more):
    """Write a COCO file. An entry is a name or a dict. By default each image has one box."""
    entries = [{"file_name": entry} if isinstance(entry, str) else entry for entry in entries]
    entries = [{"id": index, "width": SIZE[0], "height": SIZE[1], **entry} for index, entry in enumerate(entries)]
    if annotations is None:
        annotations = [{"image_id": entry["id"]} for entry in entries]
    plain = {"image_id": entries[0]["id"], "category_id": categories[0][0], "bbox": [20, 10, 40, 30], "iscrowd": 0}
    content = {
        "images": entries,
        "annotations": [{"id": index, **plain, **entry} for index, entry in enumerate(annotations, 1)],
        "categories": [{"id": number, "name": name} for number, name in categories],
    }
    return write(path, content | more)


def listed(data="data", known=None, **settings):
    """Return the listing, with each scene's boxes, split and group by its name, and all that the user was told."""
    said = []

    def report(what, items):
        if items:
            said.append(f"{len(items)} {what}: {'; '.join(items)}")

    listing = list_scenes(Path(data), DetectSettings(**settings), report, said.append, known)
    return SimpleNamespace(
        **listing._asdict(),
        said="\n".join(said),
        boxes={
            scene.name: [(box.label, tuple(round(edge, 2) for edge in box.bounds)) for box in scene.boxes]
            for scene in listing.scenes
        },
        splits={scene.name: scene.split for scene in listing.scenes},
        groups={scene.name: scene.group for scene in listing.scenes},
    )
