"""The tracker keeps each subject's id, and gives it to nobody else."""

import numpy as np
import pytest
from support.crowds import boxes_at, fish, pedestrians, seen, tracked

from treadle._tracking.scores import tally
from treadle._tracking.tracker import Detections, Tracker, TrackerSettings


def ids_by_frame(frames, **settings):
    """Return the id of each detection, in their order, or None."""
    tracker = Tracker(TrackerSettings(**settings))
    result = []
    for detections in frames:
        found = tracker.update(detections)
        ids = dict(zip(map(tuple, found.detections.boxes), found.ids.tolist(), strict=True))
        result.append([ids.get(tuple(box)) for box in detections.boxes])
    return result


def test_subjects_that_cross_unseen_keep_their_ids():
    frames = [seen((3 * n, 50), (150 - 3 * n, 50)) for n in range(50)]
    frames[20:30] = [seen()] * 10
    assert ids_by_frame(frames)[30:] == [[1, 2]] * 20


def test_a_weak_detection_continues_a_track_and_starts_none():
    frames = [seen((n, 50), (300, 300), confidences=[0.9 if n < 3 else 0.2, 0.2]) for n in range(50)]
    assert ids_by_frame(frames) == [[1, None]] * 50
    assert ids_by_frame([seen((0, 0)), seen((0, 0), confidences=0.05)]) == [[1], [None]]


def test_a_confident_detection_is_preferred_to_a_closer_weak_one():
    frames = [seen((50, 50))] * 5 + [seen((50, 50), (52, 50), confidences=[0.3, 0.9])]
    assert ids_by_frame(frames)[-1] == [None, 1]


def test_a_lone_false_detection_gets_no_id():
    frames = [seen((0, 0)), seen((0, 0), (300, 0)), seen((0, 0)), *[seen((0, 0), (0, 300))] * 2]
    assert ids_by_frame(frames) == [[1], [1, None], [1], [1, None], [1, 2]]


def test_a_box_that_collapses_for_a_frame_does_not_end_its_track():
    frames = [seen((50, 50), size=100)] * 20 + [seen((50, 45), size=(20, 40)), seen((68, 66), size=68)]
    assert ids_by_frame(frames)[-1] == [1]


def test_smoothing_stays_near_the_detected_box():
    frames = [seen((50, 50), size=100)] * 20 + [seen((50, 50), size=40)]
    assert abs(tracked(frames, subjects=1)[20].boxes - frames[20].boxes).max() <= 4


@pytest.mark.parametrize("subjects", [None, 2])
def test_classes_are_kept_apart(subjects):
    frames = [seen((50, 50), (54, 50), labels=[0, 1])] * 8 + [seen((50, 50), (54, 50), labels=[1, 0])]
    assert ids_by_frame(frames, subjects=subjects)[-1] == [2, 1]


def test_a_wrong_class_in_the_first_frame_does_not_use_up_an_id():
    frames = [seen((0, 0), (200, 0), labels=labels) for labels in ([0, 0], [0, 1], [0, 1])]
    assert ids_by_frame(frames, subjects=2) == [[1, 2]] * 3


def test_reported_fault_8_two_subjects_never_become_more_than_two_tracks():
    rng = np.random.default_rng(0)
    frames = []
    for _ in range(20):  # both hide, and come out elsewhere, at times with a false detection
        centres = rng.uniform(0, 1000, (3, 2))
        frames += [seen()] * 35 + [seen(*centres[:2])] * 2 + [seen(*centres, confidences=[0.9, 0.9, 0.6])]
    assert max(filter(None, (track for ids in ids_by_frame(frames) for track in ids))) > 30
    assert {frozenset(ids[:2]) for ids in ids_by_frame(frames, subjects=2)} == {frozenset(), frozenset({1, 2})}


def test_reported_fault_8_the_state_does_not_grow_with_the_video():
    tracker = Tracker(TrackerSettings(patience=2))
    sizes = []
    for number in range(300):
        tracker.update(seen((500 * (number // 3), 0)))
        sizes.append(len(tracker.state()))
    assert tracker.num_ids == 100
    assert max(sizes[30:]) == max(sizes[:30]) < 5000


def test_reported_fault_9_empty_frames_age_tracks():
    def id_after(gap):
        return ids_by_frame([seen((50, 50))] * 20 + [seen()] * gap + [seen((50, 50))] * 2)[-1]

    assert (id_after(30), id_after(31)) == ([1], [2])


def test_reported_fault_9_subjects_move_on_during_empty_frames():
    frames = [seen((4 * n, 50)) for n in range(20)] + [seen()] * 15 + [seen((76, 50), (140, 50))]
    assert ids_by_frame(frames)[-1] == [None, 1]


def test_reported_fault_10_trackers_share_no_ids():
    first, second = Tracker(TrackerSettings()), Tracker(TrackerSettings())
    assert first.update(seen((0, 0), (90, 0))).ids.tolist() == [1, 2]
    assert second.update(seen((90, 0))).ids.tolist() == [1]


def test_a_known_subject_is_picked_up_however_long_it_was_gone():
    frames = [seen((50, 50), (500 + 3 * n, 50)) for n in range(10)] + [seen((50, 50))] * 400
    assert ids_by_frame([*frames, seen((90, 900), (50, 50))], subjects=2)[-1] == [2, 1]


@pytest.mark.parametrize("scale", [1, 0.1])
def test_an_id_that_went_to_a_reflection_returns_to_the_subject(scale):
    frames = [seen((50, 50))] * 5 + [seen((400, 50), confidences=0.55 * scale)] * 5
    frames += [seen((50, 50), (400, 50), confidences=[0.9 * scale, 0.55 * scale])] * 10
    assert ids_by_frame(frames, subjects=1, threshold=0.5 * scale)[-3:] == [[1, None]] * 3


@pytest.mark.parametrize("subjects", [None, 2])
def test_a_box_that_is_detected_as_two_classes_is_one_subject(subjects):
    frame = seen((50, 50), (50, 51), (200, 50), labels=[1, 0, 0], confidences=[0.25, 0.3, 0.2])
    found = tracked([frame] * 3, threshold=0.1, subjects=subjects)
    assert [subjects.boxes[:, 1].round().tolist() for subjects in found.values()] == [[41, 40]] * 3


def test_the_many_weak_detections_under_a_low_threshold_lead_no_track_astray():
    rng = np.random.default_rng(0)
    truth, frames = fish(3, 0.5, num_frames=60, missed=0.15)
    cluttered = []
    for frame in frames:
        boxes = np.vstack([frame.boxes, boxes_at(rng.uniform(0, 1000, (200, 2)), 16)])
        confidences = np.concatenate([frame.confidences / 5, rng.uniform(0.01, 0.06, 200)])
        cluttered.append(Detections(boxes, np.zeros(len(boxes), int), confidences))
    clean_idf1 = tally(truth, tracked(frames)).scores()["idf1"]
    assert tally(truth, tracked(cluttered, threshold=0.1)).scores()["idf1"] > clean_idf1 - 0.05


def test_a_brief_false_detection_takes_no_id_from_a_faint_subject():
    frames = [seen((50, 50))] * 5 + [seen((50, 50), (400, 50), confidences=[0.3, 0.9])] * 3
    assert ids_by_frame(frames, subjects=1)[-3:] == [[1, None]] * 3


@pytest.mark.parametrize(("speed", "subjects"), [(0.1, None), (1.5, 5), (3, 5)])
def test_fast_small_animals_are_followed(speed, subjects):
    truth, frames = fish(0, speed, num_frames=100)
    scores = tally(truth, tracked(frames, subjects=subjects)).scores()
    assert (scores["switches"], scores["false"]) == (0, 0)
    assert scores["idf1"] > 0.97


@pytest.mark.parametrize("subjects", [None, 2])
def test_appearance_tells_subjects_that_turned_back_while_hidden(subjects):
    rng = np.random.default_rng(0)
    looks = 1 + np.eye(2, 8)  # as of two animals of a kind, their similarity is 0.9
    offsets = [*range(60, 0, -2), *range(0, 60, 2)]
    frames = [seen((-n, 0), (n, 0), embeddings=looks + rng.normal(0, 0.05, (2, 8))) for n in offsets]
    frames[22:38] = [seen()] * 16
    assert ids_by_frame([frame._replace(embeddings=None) for frame in frames], subjects=subjects)[-1] == [2, 1]
    assert ids_by_frame(frames, subjects=subjects)[-1] == [1, 2]


def test_embeddings_that_tell_nothing_do_no_harm():
    rng = np.random.default_rng(0)
    truth, frames = fish(1, 0.5, num_frames=60)
    frames = [frame._replace(embeddings=rng.normal(1, 1, (len(frame.boxes), 16))) for frame in frames]
    assert tally(truth, tracked(frames)).scores()["switches"] == 0


@pytest.mark.parametrize("subjects", [None, 3])
def test_a_tracker_goes_on_from_its_state_to_the_same_bits(subjects):
    rng = np.random.default_rng(0)
    frames = [seen(), *pedestrians(0, num_frames=40)[1]]
    settings = TrackerSettings(subjects=subjects)
    unbroken = Tracker(settings)
    for frame in frames:
        frame = frame._replace(embeddings=rng.normal(1, 1, (len(frame.boxes), 4)))
        resumed = Tracker(settings)
        resumed.load_state(unbroken.state())
        assert np.array_equal(resumed.update(frame).boxes, unbroken.update(frame).boxes)
        assert resumed.state() == unbroken.state()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [0, 1e-9, 1e9])
def test_boxes_of_absurd_sizes_are_followed(size):
    frames = [seen((5, 5), size=size)] * 3 + [seen((1e9, 5))] * 3
    assert ids_by_frame(frames, subjects=1) == [[1]] * 6
