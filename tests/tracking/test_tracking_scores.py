"""The tracking scores equal those worked out by hand, and TrackEval's. MOT files are read in each of their layouts."""

import random
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from support.crowds import boxes_at, seen, tracked
from support.paths import SHARED_DATA

from treadle._tracking import mot
from treadle._tracking.scores import Subjects, TrueFrame, tally
from treadle.errors import DataError

SEQUENCES = [SHARED_DATA / "formats/mot" / name for name in ("TUD-Campus", "TUD-Stadtmitte")]
needs_sequences = pytest.mark.skipif(not SEQUENCES[0].exists(), reason="needs the MOT sequences")
TRUTH = "1,1,10,20,30,40.5,1,-1,-1,-1\n2,1,12,20,30,40,1,-1,-1,-1\n2,2,90,20,30,40,1,-1,-1,-1\n"


def subjects(places):
    """Boxes of 20 x 20, from each id's x."""
    return Subjects(np.array(list(places), int), boxes_at([(x, 0) for x in places.values()]))


def scores_of(true_frames, found_frames):
    truth = {index: TrueFrame(subjects(places)) for index, places in enumerate(true_frames)}
    return tally(truth, dict(enumerate(map(subjects, found_frames)))).scores()


def written(text):
    Path("mot.txt").write_text(text)
    return Path("mot.txt")


def test_the_truth_scores_1_against_itself_whatever_its_ids():
    scores = scores_of([{0: 0, 7: 50}] * 3, [{9: 0, 0: 50}] * 3)
    assert scores == {"hota": 1, "deta": 1, "assa": 1, "mota": 1, "idf1": 1, "false": 0, "missed": 0, "switches": 0}


def test_a_track_that_is_cut_in_two():
    scores = scores_of([{1: 0}] * 4, [{1: 0}, {1: 0}, {1: 0}, {2: 0}])
    association = (3 * 3 / 4 + 1 / 4) / 4
    expected = {"hota": association**0.5, "deta": 1, "assa": association, "mota": 3 / 4, "idf1": 3 / 4}
    assert scores == pytest.approx(expected | {"false": 0, "missed": 0, "switches": 1})


def test_a_loose_box_counts_at_the_thresholds_that_it_reaches():
    scores = scores_of([{1: 0}], [{1: 8}])  # the IoU is 12 / 28, which is over 8 of the 19 thresholds
    assert (scores["hota"], scores["mota"], scores["idf1"]) == pytest.approx((8 / 19, -1, 0))


def test_a_match_is_kept_though_another_box_fits_better():
    scores = scores_of([{1: 0}] * 2, [{1: 0}, {1: 4, 2: 0}])
    assert (scores["switches"], scores["false"]) == (0, 1)


def test_a_switch_is_counted_across_a_gap():
    scores = scores_of([{1: 0}] * 3, [{1: 0}, {}, {2: 0}, {2: 0}])
    assert (scores["switches"], scores["missed"], scores["false"], scores["mota"]) == (1, 1, 1, 0)


def test_no_tracks_score_0():
    scores = scores_of([{1: 0}], [])
    assert (scores["hota"], scores["mota"], scores["idf1"], scores["missed"]) == (0, 0, 0, 1)


def test_the_pose_error_is_over_the_labelled_joints_of_matched_subjects():
    true = subjects({1: 0, 2: 50})._replace(points=np.array([[[0, 0], [np.nan] * 2], [[50, 0], [50, 0]]]))
    found = subjects({1: 200, 2: 0})._replace(points=np.array([[[0, 0], [0, 0]], [[3, 4], [9, 9]]]))
    assert tally({0: TrueFrame(true)}, {0: found}).scores()["error_px"] == 5


@needs_sequences
def test_the_scores_equal_trackevals():
    tallies = []
    for folder in SEQUENCES:
        result = {index: frame.subjects for index, frame in mot.read_truth(folder / "result.txt").items()}
        tallies.append(tally(mot.read_truth(folder / "gt/gt.txt"), result))
    expected = [
        [0.391397, 0.418047, 0.369121, 0.526462, 0.557659, 13, 150, 7],
        [0.397849, 0.392268, 0.408841, 0.564014, 0.644619, 45, 452, 7],
        [0.399957, 0.397683, 0.412450, 0.555116, 0.624296, 58, 602, 14],
    ]
    for one, row in zip([*tallies, tallies[0] + tallies[1]], expected, strict=True):
        assert list(one.scores().values()) == pytest.approx(row, abs=1e-6)


@needs_sequences
def test_the_defaults_track_people_as_well_as_bytetrack():
    tallies = []
    for folder in SEQUENCES:
        detections = mot.read_detections(folder / "det/det.txt")
        frames = [detections.get(index, seen()) for index in range(max(detections) + 1)]
        tallies.append(tally(mot.read_truth(folder / "gt/gt.txt"), tracked(frames)))
    assert (tallies[0] + tallies[1]).scores()["hota"] >= 0.514


def test_since_2016_a_distractor_may_be_found_and_a_car_may_not():
    rows = ["1,1,-10,-10,20,20,1,1,1", "1,2,40,-10,20,20,0,7,1", "1,3,90,-10,20,20,0,3,1", "1,4,140,-10,20,20,0,8,1"]
    scores = tally(mot.read_truth(written("\n".join(rows))), {0: subjects({1: 0, 2: 50, 3: 100})}).scores()
    assert (scores["false"], scores["missed"]) == (1, 0)


def test_in_the_layout_of_2015_the_eighth_column_is_no_class():
    path = written("1,1,-10,-10,20,20,1,4.48,5.5,0\n1,2,40,-10,20,20,0,7,5,0\n")
    scores = tally(mot.read_truth(path), {0: subjects({1: 0, 2: 50})}).scores()
    assert (scores["false"], scores["missed"]) == (1, 0)
    assert mot.read_detections(path)[0].labels.tolist() == [-1, -1]


def test_every_class_of_a_labelling_tool_is_scored():
    assert mot.read_truth(written("1,1,0,0,9,9,1,2,1\n1,2,20,0,9,9,1,3,1"))[0].subjects.ids.tolist() == [1, 2]


@pytest.mark.parametrize("ending", ["", ",-1", ",-1,-1,-1,-1"])
def test_detections_without_confidences_are_all_kept(ending):
    assert mot.read_detections(written(f"3,-1,1,2,3,4{ending}"))[2].confidences.tolist() == [1]


@pytest.mark.parametrize(
    "text",
    [
        TRUTH,
        TRUTH.replace(",", " "),
        TRUTH.replace(",", ";").replace(".", ","),
        "frame,id,bb_left,bb_top,bb_width,bb_height,conf,x,y,z\n" + TRUTH,
        "".join(reversed(TRUTH.splitlines(keepends=True))),
    ],
)
def test_mot_files_are_read_as_people_save_them(text):
    truth = mot.read_truth(written(text))
    assert truth[0].subjects.boxes.tolist() == [[10, 20, 40, 60.5]]
    assert sorted(truth[1].subjects.ids) == [1, 2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "lists no boxes"),
        ("0,1,1,1,5,5", "line 1 has the frame 0"),
        ("99999999,1,1,1,5,5", "1 to 10,000,000"),
        ("1,1,1,1,5", "line 1 has no height"),
        ("1,1,1,1,-5,5", "negative width"),
        ("1.5,1,1,1,5,5", "no whole number"),
        ("1,1,1e30,1,5,5", "beyond the limit"),
        ("1,-1,1,1,5,5", "Are these detections"),
        ("1,1,1,1,5,5\n1,1,9,9,5,5", "the same id"),
        ("frame,id,x1,y1,x2,y2\n1,1,1,1,5,5", "is no MOT file"),
        pytest.param("1,1,1,1,5,5\n" * 2001, "over 2,000 boxes", id="crowded"),
    ],
)
def test_a_bad_mot_file_is_refused_with_its_cause(text, cause):
    with pytest.raises(DataError, match=cause):
        mot.read_truth(written(text))


@pytest.mark.filterwarnings("error")
def test_a_damaged_mot_file_is_tracked_and_scored_or_refused():
    rng = random.Random(0)
    words = ["", " ", "0", "-1", "1e999", "1e9", "-1e9", "1e-300", "nan", "9" * 30, "é", '"', ",", ";", "\t", "\n"]
    num_read = 0
    for _ in range(100):
        cells = TRUTH.split(",")
        for _ in range(2):
            cells[rng.randrange(len(cells))] = rng.choice(words)
        with suppress(DataError):
            path = written(",".join(cells))
            scores = tally(mot.read_truth(path), tracked(mot.read_detections(path).values())).scores()
            assert 0 <= scores["hota"] <= 1
            num_read += 1
    assert 5 < num_read < 95
