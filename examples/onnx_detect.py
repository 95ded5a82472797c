"""Detect objects with an exported `detect` model, without PyTorch or Treadle.

python examples/onnx_detect.py model.onnx photo.jpg [more.jpg ...]

It gives the boxes of `treadle predict` for 8-bit images that need no tiles.
"""

import json
import sys

import cv2
import numpy as np
import onnxruntime

MIN_CONFIDENCE = 0.01


def ious(first, second):
    corners = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    shared = corners.clip(0).prod(2)
    first_areas, second_areas = ((boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (first, second))
    return shared / (first_areas[:, None] + second_areas - shared)


def detect(session, about, image):
    """Return a row for each object in an RGB image: left, top, right, bottom, the class's index, the confidence."""
    steps = about["preprocessing"]
    size = np.array(image.shape[1::-1])
    scale = steps["scale"] or steps["long_side"] / size.max()
    new_size = (size * scale).round().astype(int)
    resized = cv2.resize(image, new_size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)
    right, bottom = -new_size % steps["multiple"]
    padded = np.pad(resized, [(0, bottom), (0, right), (0, 0)], constant_values=steps["fill"])
    [boxes], [scores], [weights] = session.run(None, {"images": padded[None]})

    # Non-maximum suppression. If you stop here, the boxes fit a little worse and some objects are found twice.
    boxes = boxes.clip(0, np.tile(new_size, 2))
    is_voter = (boxes[:, 2:] > boxes[:, :2]).all(1) & (scores.max(1) >= MIN_CONFIDENCE)
    boxes, scores, weights = boxes[is_voter], scores[is_voter], weights[is_voter]
    cells, classes = np.nonzero(scores >= about["confidence"])
    if not len(cells):
        return np.zeros((0, 6))
    sized = np.hstack([boxes[cells, :2], boxes[cells, 2:] - boxes[cells, :2]])
    kept = cv2.dnn.NMSBoxesBatched(sized, scores[cells, classes], classes, 0, about["nms_iou"])
    cells, classes = cells[kept], classes[kept]

    # Box voting: each side moves to its weighted mean over the boxes that overlap.
    found = boxes[cells]
    for _ in range(2):
        agreement = ious(found, boxes) ** 3
        found = agreement @ (boxes * weights) / (agreement @ weights)

    # A box loses confidence if it overlaps a better one of the same object.
    overlaps = ious(found, found)
    may_be_same = (classes[:, None] == classes) | (overlaps > 0.7)
    confidences = scores[cells, classes] * np.exp(-(np.tril(overlaps * may_be_same, -1).max(1) ** 2) / 0.4)
    rows = np.column_stack([found * np.tile(size / new_size, 2), classes, confidences])[np.argsort(-confidences)]
    return rows[rows[:, 5] >= about["confidence"]]


def main(model, *files):
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    about = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    for file in files:
        image = cv2.cvtColor(cv2.imread(file), cv2.COLOR_BGR2RGB)  # upright, by its EXIF
        for *bounds, index, confidence in detect(session, about, image):
            label = about["class_ids"][int(index)], about["classes"][int(index)]
            print(file, *label, f"{confidence:.4f}", *(f"{side:.2f}" for side in bounds), sep="\t")


if __name__ == "__main__":
    main(*sys.argv[1:])
