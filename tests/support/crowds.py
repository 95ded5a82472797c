"""Generated tracks, and what a faulty detector would make of them."""

import numpy as np

from treadle._tracking.scores import Subjects, TrueFrame
from treadle._tracking.tracker import Detections, Tracker, TrackerSettings


def boxes_at(centres, size=20):
    centres = np.array(centres, float).reshape(-1, 2)
    return np.concatenate([centres - np.divide(size, 2), centres + np.divide(size, 2)], 1)


def seen(*centres, size=20, labels=0, confidences=0.9, embeddings=None):
    count = len(centres)
    return Detections(boxes_at(centres, size), np.full(count, labels), np.full(count, confidences), embeddings)


def tracked(frames, **settings):
    tracker = Tracker(TrackerSettings(**settings))
    return {index: Subjects(*tracker.update(detections)[:2]) for index, detections in enumerate(frames)}


def pedestrians(seed, num_frames=150, count=14):
    """People cross a street of 640 pixels. The nearer hide the further, whose boxes get worse and then vanish."""
    rng = np.random.default_rng(seed)
    heights = np.sort(rng.uniform(110, 280, count))[::-1]
    sizes = np.stack([heights * 0.36, heights], 1)
    speeds = rng.choice([-1, 1, 0.1], count) * heights * rng.uniform(0.015, 0.035, count)
    x = rng.uniform(0, 640, count) - speeds * rng.uniform(0, num_frames, count)
    phases = rng.uniform(0, 6, count)
    noise = np.zeros((count, 4))
    truth, frames = {}, []
    for frame in range(num_frames):
        noise = 0.7 * noise + 0.7 * rng.standard_t(5, noise.shape)  # a detector errs alike in like frames
        sizes[:, 0] = heights * 0.36 + 3 * abs(speeds) * np.sin(phases + frame * 0.45)  # strides
        speeds += rng.normal(0, 0.0008, count) * heights
        x += speeds
        ids = np.flatnonzero((x > 0) & (x < 640))
        boxes = boxes_at(np.stack([x, 200 + heights * 0.3], 1)[ids], sizes[ids])
        truth[frame] = TrueFrame(Subjects(ids, boxes))
        shared = np.minimum(boxes[:, None, 2], boxes[:, 2]) - np.maximum(boxes[:, None, 0], boxes[:, 0])
        hidden = np.tril(shared.clip(0), -1).max(1, initial=0) / sizes[ids, 0]
        errors = noise[ids] * np.tile(sizes[ids] * [1, 0.5], 2) * (0.06 + 0.15 * hidden[:, None])
        confidences = (0.95 - 0.7 * hidden + rng.normal(0, 0.08, len(ids))).clip(0, 1)
        is_found = (hidden < rng.uniform(0.5, 0.8, len(ids))) & (rng.random(len(ids)) > 0.05)
        false = boxes_at(rng.uniform([0, 200], [640, 300], (rng.poisson(0.3), 2)), [60, 160])
        boxes = np.concatenate([(boxes + errors)[is_found], false])
        confidences = np.concatenate([confidences[is_found], rng.uniform(0.1, 0.7, len(false))])
        frames.append(Detections(boxes, np.zeros(len(boxes), int), confidences))
    return truth, frames


def fish(seed, speed, num_frames=150, count=5, missed=0.03):
    """Animals of 20 pixels swim in a tank of 1,000, at about `speed` of their lengths in a frame."""
    rng = np.random.default_rng(seed)
    centres = rng.uniform(100, 900, (count, 2))
    headings = rng.uniform(0, 2 * np.pi, count)
    truth, frames = {}, []
    for frame in range(num_frames):
        headings += rng.normal(0, 0.2, count) + 0.5 * (np.linalg.norm(centres - 500, axis=1) > 450)
        directions = np.stack([np.cos(headings), np.sin(headings)], 1)
        centres = centres + directions * 20 * speed * rng.uniform(0.8, 1.2, (count, 1))
        boxes = boxes_at(centres, 8 + 12 * abs(directions))
        truth[frame] = TrueFrame(Subjects(np.arange(count), boxes))
        boxes = rng.permutation((boxes + rng.normal(0, 0.6, boxes.shape))[rng.random(count) > missed])
        frames.append(Detections(boxes, np.zeros(len(boxes), int), np.full(len(boxes), 0.9)))
    return truth, frames
