"""Writing YOLO's text files, and a table of boxes."""

from collections.abc import Iterator

from treadle.recipes.outputs import csv_lines

from .export import Export, Files


def yolo_files(export: Export) -> Files:
    """YOLO numbers its classes from 0, so another format's numbers cannot be kept. A gap is named by its number."""
    classes = export.facts["classes"]
    ids = export.facts["class_ids"] if export.facts["format"] == "YOLO" else range(len(classes))
    numbers = dict(zip(classes, ids, strict=True))
    named = dict(zip(ids, classes, strict=True))
    names = [named.get(number, str(number)) for number in range(max(ids) + 1)]
    yield "labels/classes.txt", [f"{name}\n".encode() for name in names]
    yield "data.yaml", [b"names:\n", *(f"  {number}: {_quoted(name)}\n".encode() for number, name in enumerate(names))]
    for image in export.images():
        width, height = image.size
        lines = []
        for detection in image.detections:
            left, top, right, bottom = detection.bounds
            centre = f"{(left + right) / 2 / width:.6f} {(top + bottom) / 2 / height:.6f}"
            size = f"{(right - left) / width:.6f} {(bottom - top) / height:.6f}"
            lines.append(f"{numbers[detection.label]} {centre} {size}\n".encode())
        yield f"labels/{image.stem}.txt", lines


def _quoted(name: str) -> str:
    return "'" + name.replace("'", "''") + "'"


def csv_files(export: Export) -> Files:
    """The columns are DeepForest's. An image without objects has one row, with empty cells."""

    def rows() -> Iterator[bytes]:
        yield csv_lines([("image_path", "xmin", "ymin", "xmax", "ymax", "label")])
        for image in export.images():
            boxes = [(image.name, *detection.bounds, detection.label) for detection in image.detections]
            yield csv_lines(boxes or [(image.name, *[None] * 5)])

    yield "boxes.csv", rows()
