"""Writing the JSON of COCO, LabelMe and Label Studio."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import quote
from xml.sax.saxutils import quoteattr

from treadle.recipes.outputs import to_json

from .export import Export, Files, PredictedImage

_LABELME_VERSION = "5.0.0"


def coco_files(export: Export) -> Files:
    """Write a data set for labelling tools, and the list of results that pycocotools' `loadRes` takes."""

    def results() -> Iterator[dict[str, object]]:
        for image in export.images():
            for detection in image.detections:
                left, top, right, bottom = detection.bounds
                width, height = round(right - left, 2), round(bottom - top, 2)
                yield {
                    "image_id": image.id,
                    "category_id": detection.class_id,
                    "bbox": [left, top, width, height],
                    "area": round(width * height, 2),
                    "score": detection.confidence,
                }

    def data_set() -> Iterator[bytes]:
        classes = zip(export.facts["class_ids"], export.facts["classes"], strict=True)
        yield b'{"info": {"description": "Predicted by Treadle"}, "licenses": [],\n"categories": '
        yield from _json_list({"id": number, "name": name, "supercategory": ""} for number, name in classes)
        yield b', "images": '
        yield from _json_list(
            {"id": image.id, "file_name": image.name, "width": image.size[0], "height": image.size[1]}
            for image in export.images()
        )
        yield b', "annotations": '
        numbered = enumerate(results(), 1)  # pycocotools takes the id 0 for no match
        yield from _json_list({"id": number, **result, "iscrowd": 0, "segmentation": []} for number, result in numbered)
        yield b"}\n"

    yield "annotations.json", data_set()
    yield "results.json", _json_list(results())


def labelme_files(export: Export) -> Files:
    for image in export.images():
        name = f"{image.stem}.json"
        shapes: list[dict[str, object]] = [
            {
                "label": detection.label,
                "points": [detection.bounds[:2], detection.bounds[2:]],
                "group_id": None,
                "shape_type": "rectangle",
                "flags": {},
            }
            for detection in image.detections
        ]
        content: dict[str, object] = {
            "version": _LABELME_VERSION,
            "flags": {},
            "shapes": shapes,
            "imagePath": Path(os.path.relpath(image.path, (export.folder / name).parent)).as_posix(),
            "imageData": None,
            "imageHeight": image.size[1],
            "imageWidth": image.size[0],
        }
        yield name, [to_json(content, indent=2).encode()]


def label_studio_files(export: Export) -> Files:
    """Write tasks whose boxes are predictions, for people to accept, and the labelling interface that they fit."""
    yield "tasks.json", _json_list(map(_task, export.images()))
    labels = [f"    <Label value={quoteattr(name)}/>" for name in export.facts["classes"]]
    lines = ["<View>", '  <Image name="image" value="$image"/>', '  <RectangleLabels name="label" toName="image">']
    yield "interface.xml", [f"{line}\n".encode() for line in (*lines, *labels, "  </RectangleLabels>", "</View>")]


def _task(image: PredictedImage) -> dict[str, object]:
    width, height = image.size
    results = []
    for number, detection in enumerate(image.detections, 1):
        left, top, right, bottom = detection.bounds
        shares = {
            "x": left / width,
            "y": top / height,
            "width": (right - left) / width,
            "height": (bottom - top) / height,
        }
        percentages = {key: round(100 * share, 4) for key, share in shares.items()}
        results.append(
            {
                "id": f"box{number}",
                "type": "rectanglelabels",
                "from_name": "label",
                "to_name": "image",
                "original_width": width,
                "original_height": height,
                "image_rotation": 0,
                "score": detection.confidence,
                "value": {**percentages, "rotation": 0, "rectanglelabels": [detection.label]},
            }
        )
    # Label Studio serves only the folders within its document root, so the name begins with the images' own.
    name = "/".join(Path(os.path.normpath(image.path.absolute())).parts[-image.name.count("/") - 2 :])
    address = f"/data/local-files/?d={quote(name, errors='surrogateescape')}"
    return {"data": {"image": address}, "predictions": [{"model_version": "treadle", "result": results}]}


def _json_list(entries: Iterable[object]) -> Iterator[bytes]:
    """Yield a list with a line for each entry."""
    yield b"["
    for index, entry in enumerate(entries):
        yield f"{',' if index else ''}\n{to_json(entry)}".encode()
    yield b"\n]\n"
