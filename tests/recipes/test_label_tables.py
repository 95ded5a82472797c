"""A table of labels is read as it was meant, or refused with its line. None is passed over."""

import csv
import gzip
import json
import math
from pathlib import Path

import openpyxl
import pytest
from support.scenes import save, scene, scenes
from support.subjects import hands

from treadle._builtin_recipes.classify.listing import list_samples
from treadle._builtin_recipes.handpose.listing import list_frames
from treadle._builtin_recipes.handpose.recordings import camera_of
from treadle._builtin_recipes.handpose.settings import HandposeSettings
from treadle._builtin_recipes.keypoints.listing import list_figures
from treadle._builtin_recipes.keypoints.settings import KeypointsSettings
from treadle._builtin_recipes.reid.listing import list_sightings
from treadle._builtin_recipes.reid.sighting import GALLERY, QUERY
from treadle._builtin_recipes.segment.legend_files import legends_in
from treadle._builtin_recipes.segment.listing import list_pairs
from treadle._builtin_recipes.segment.settings import SegmentSettings
from treadle._formats import numbers
from treadle._formats.headings import names_group, names_individual
from treadle._formats.tables import read_rows
from treadle._migration.settings import format_1_values
from treadle.errors import DataError, SettingError

COUNT = 8
SPLITS = ["train"] * 6 + ["test"] * 2
PATIENTS = [f"p{number // 2}" for number in range(COUNT)]


def fill(pattern, number):
    return pattern.format(n=number, two=number % 2, half=number // 4, patient=PATIENTS[number], split=SPLITS[number])


def images(pattern):
    for number in range(COUNT):
        save(fill(pattern, number), scene(0)[0])


def table(header, row, path="data/labels.csv", rows=range(COUNT)):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("\n".join([header, *(fill(row, number) for number in rows)]) + "\n")
    return Path(path)


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new, 1))


def ignore(*_):
    pass


def by_number(samples):
    return sorted(samples, key=lambda sample: sample.image.stem)


def classified(**settings):
    return by_number(list_samples(Path("data"), [], **settings))


def identified(**settings):
    return by_number(list_sightings(Path("data"), print, **settings))


def segmented(**settings):
    return list_pairs(Path("data"), SegmentSettings(**settings), ignore)


def hand_frames(**settings):
    return list_frames(Path("data"), HandposeSettings(**settings), ignore)[1]


def splits_and_groups(samples):
    return [sample.split for sample in samples], [sample.group for sample in samples]


def test_one_rule_for_headings():
    assert all(
        map(names_individual, ["patient", "Subject No.", "animal_id", "MouseName", "PatientIdentifier", "cow_id"])
    )
    assert not any(map(names_individual, ["site", "video_id", "id", "bird", "patient_age"]))
    assert all(map(names_group, ["site", "Video ID", "session_nr", "case"]))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("image_name,mask_name,split,patient", "images/{n}.png,masks/{n}.png,{split},{patient}"),
        ("image,mask,split,patient", "{n},{n},{split},{patient}"),
        ("image,mask,phase,patient", "images/{n}.png,masks/{n}.png,{split},{patient}"),
        ("Bild,Maske,split,patient", "images/{n}.png,masks/{n}.png,{split},{patient}"),
        ("image_id,label,split,patient", "{n},{two},{split},{patient}"),
        ("patient,scan,fold", "{patient},{n}.png,{split}"),
    ],
)
def test_a_table_beside_masks_gives_its_splits_and_groups(header, row):
    scenes(COUNT)
    table(header, row)
    assert splits_and_groups(segmented()) == (SPLITS, PATIENTS)
    assert all(pair.mask == Path("data/masks", pair.image.name) for pair in segmented())


def test_a_table_that_masks_cannot_follow_is_refused():
    scenes(COUNT)
    path = table("image,mask", "images/{n}.png,masks/{n}.png")
    edit(path, "masks/0.png", "")
    with pytest.raises(DataError, match="line 2: a path is empty"):
        segmented()
    assert len(segmented(tables="basic")) == COUNT
    table("Bild,Maske", "images/{n}.png,masks/{two}.png")
    with pytest.raises(DataError, match=r"line 4: .* call its columns image and mask"):
        segmented()


def test_a_table_about_something_else_changes_nothing():
    scenes(COUNT)
    table("id,patient,split", "{n},{patient},{split}", rows=[0, 2, 7])
    assert splits_and_groups(segmented()) == ([None] * COUNT, [None] * COUNT)


@pytest.mark.parametrize(
    ("header", "row", "path"),
    [
        ("path,label,patient,split", "c{two}/{n}.png,c{two},{patient},{split}", "data/labels.csv"),
        ("file,diagnosis,patient,phase,age", "{n}.png,{two},{patient},{split},{half}", "data/labels.csv"),
        ("image_id,patient,split,width", "{n},{patient},{split},{half}", "data/meta/images.csv"),
    ],
)
def test_a_table_beside_class_folders_gives_its_splits_and_groups(header, row, path):
    images("data/c{two}/{n}.png")
    table(header, row, path)
    assert splits_and_groups(classified()) == (SPLITS, PATIENTS)
    assert [sample.label for sample in classified()] == ["c0", "c1"] * 4


@pytest.mark.parametrize("heading", ["label", "diagnosis"])
def test_folders_and_a_table_with_other_classes_are_refused(heading):
    images("data/batch{half}/{n}.png")
    table(f"path,{heading},patient", "batch{half}/{n}.png,c{two},{patient}")
    with pytest.raises(DataError, match=rf"column {heading} does not match .* as the data.* move labels\.csv out"):
        classified()
    assert {sample.label for sample in classified(basic_tables=True)} == {"batch0", "batch1"}


def test_a_split_that_contradicts_the_folders_is_refused():
    images("data/train/c{two}/{n}.png")
    table("file,split", "{n}.png,{split}")
    with pytest.raises(DataError, match=r"line 8: .* test split here, and elsewhere in train"):
        classified()


@pytest.mark.parametrize(
    ("header", "row"), [("image_id", "{n}"), ("image_id", "{n}.png"), ("id,image_id", "{half},{n}")]
)
def test_images_may_be_named_by_their_ids_and_splits_by_any_heading(header, row):
    images("data/images/{n}.png")
    table(f"{header},label,phase,stage", row + ",c{two},{split},arterial")
    assert [(sample.image.stem, sample.split) for sample in classified()] == list(zip("01234567", SPLITS, strict=True))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("path,animal_id", "site{half}/{n}.png,{patient}"),
        ("path,label,animal_id", "site{half}/{n}.png,species{half},{patient}"),
        ("id,path,name", "{n},site{half}/{n}.png,{patient}"),
    ],
)
def test_the_column_of_individuals_gives_the_identities(header, row):
    images("data/site{half}/{n}.png")
    table(header, row)
    assert [sighting.group for sighting in identified()] == PATIENTS


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("path,zebra", "site{half}/{n}.png,{patient}", "column zebra does not match"),
        ("path,camera", "site{half}/{n}.png,{two}", "column camera does not match"),
        ("path,label,user", "site{half}/{n}.png,{patient},u{half}", "column user or in label"),
        ("id,path,zebra", "{n},site{half}/{n}.png,{patient}", "column id or in zebra"),
    ],
)
def test_identities_in_doubt_are_refused(header, row, message):
    images("data/site{half}/{n}.png")
    table(header, row)
    with pytest.raises(DataError, match=message):
        identified()
    assert len(identified(basic_tables=True)) == COUNT


def test_tables_of_identities_are_joined_if_their_names_are_splits():
    images("data/images/{n}.png")
    for name, rows in (("train", range(6)), ("query", [6]), ("gallery", [7])):
        table("path,identity", "{n}.png,{patient}", f"data/{name}.csv", rows)
    assert splits_and_groups(identified()) == (SPLITS, PATIENTS)
    assert [sighting.role for sighting in identified()[6:]] == [QUERY, GALLERY]
    Path("data/query.csv").rename("data/more.csv")
    with pytest.raises(DataError, match="Give one of them as the data"):
        identified()


@pytest.mark.parametrize(
    "notes",
    [
        {2: '"blurred'},
        {7: '"blurred'},
        {2: '"blurred', 3: '"sharp'},
        {2: '"blurred', 6: '5"'},
        {2: '"', 3: '"'},
        {2: '"', 6: '"'},
    ],
)
def test_a_quote_that_is_left_open_is_refused_with_its_line(notes):
    Path("a.csv").write_text("\n".join(["path,label,note", *(f"{n}.png,x,{notes.get(n, 'ok')}" for n in range(COUNT))]))
    with pytest.raises(DataError, match=f"line {min(notes) + 2}: a quote"):
        read_rows(Path("a.csv"))


def test_a_quoted_cell_may_have_line_breaks():
    Path("a.csv").write_text('a,b,c\n1,"two\nlines" ,3\n4,5" nail,"red, big\n\nand ""round"", too"\n7,8,9')
    assert [(row.line, len(row.cells)) for row in read_rows(Path("a.csv"))] == [(1, 3), (2, 3), (4, 3), (7, 3)]


@pytest.mark.parametrize(
    ("read", "header", "row"),
    [
        (classified, "path,label", "images/{n}.png,{patient}"),
        (classified, "images/0.png,p0", "images/{n}.png,{patient}"),
        (classified, "path,label,note", "images/{n}.png,{patient},"),
        (identified, "path,identity", "images/{n}.png,{patient}"),
        (segmented, "image,mask,patient", "images/{n}.png,masks/{n}.png,{patient}"),
        (hand_frames, "file,subject,a_u,a_v,a_d", "images/{n}.png,{patient},1,2,300"),
    ],
)
def test_a_row_with_a_cell_too_many_is_refused(read, header, row):
    images("data/images/{n}.png")
    edit(table(header, row), "p1", "gull, herring")
    with pytest.raises(DataError, match=r"line 4: it has \d cells, and the header \d"):
        read()


def deeplabcut(parts, *rows):
    header = ["scorer" + ",me,me" * len(parts), "bodyparts" + "".join(f",{part},{part}" for part in parts)]
    return "\n".join([*header, "coords" + ",x,y" * len(parts), *rows, ""])


@pytest.mark.parametrize("row", ["1.png,32,25,2,3,4", "1.png,32,25,2,,"])
def test_a_decimal_comma_never_shifts_coordinates(row):
    Path("a.csv").write_text(deeplabcut(["head", "tail"], "0.png,1,2,3,4", row, "2.png,1,2,3,4"))
    with pytest.raises(DataError, match="line 5: it has 6 cells, and the header 5"):
        list_figures(Path("a.csv"), None, ignore)


def test_each_part_of_a_joined_deeplabcut_table_is_read_by_its_own_header():
    first = deeplabcut(["head", "tail"], "a/0.png,1,2,3,4")
    Path("a.csv").write_text(first + deeplabcut(["tail", "paw", "head"], "b/0.png,7,8,9,10,5,6"))
    labels = list_figures(Path("a.csv"), None, ignore)
    assert labels.joints == ["head", "tail", "paw"]
    assert labels.figures[0].points.ravel().tolist() == pytest.approx([1, 2, 3, 4, math.nan, math.nan], nan_ok=True)
    assert labels.figures[1].points.ravel().tolist() == [5, 6, 7, 8, 9, 10]


def test_hands_with_other_headings_and_a_missing_joint():
    hands(3)
    path = Path("data/joints.csv")
    edit(path, "subject,split", "subject_no,phase")
    edit(path, ",".join(read_rows(path)[1].cells[3:6]), "<NA>,<NA>,<NA>")
    frames = hand_frames()
    assert [frame.group for frame in frames] == ["S0", "S1", "S2"]
    assert frames[0].labelled.tolist() == [False] + [True] * 20
    assert {frame.group for frame in hand_frames(**format_1_values("handpose"))} == {"depth"}
    path.write_text(path.read_text()[:-60])
    with pytest.raises(DataError, match="line 4: the row is cut short"):
        hand_frames()


@pytest.mark.parametrize(
    "content",
    [
        {"width": 320, "height": 240, "intrinsic_matrix": [240.5, 0, 0, 0, 241, 0, 160, 120, 1]},
        {"camera_matrix": [[240.5, 0, 160], [0, 241, 120], [0, 0, 1]], "distortion": [0.1, 0.2]},
    ],
)
def test_a_camera_may_be_a_matrix_in_json(content):
    Path("intrinsics.json").write_text(json.dumps(content, indent=1))
    assert camera_of(Path("0.png"), None) == (240.5, 241, 160, 120)


PLAIN = ["background", "disc", "box"]
FORESTS = ["background", "forest, deciduous", "forest, coniferous"]


@pytest.mark.parametrize(
    ("suffix", "text", "names"),
    [
        ("csv", 'id,name\n0,background\n1,"forest, deciduous"\n2,"forest, coniferous"', FORESTS),
        ("csv", '0,background\n1,"forest, deciduous"\n2,"forest, coniferous"', FORESTS),
        ("json", json.dumps(dict(enumerate(FORESTS))), FORESTS),
        ("txt", "\n".join(FORESTS), FORESTS),
        ("txt", "none\nTumor: invasive\nTumor: in situ", ["none", "Tumor: invasive", "Tumor: in situ"]),
        ("csv", ",name,value\n0,disc,1\n1,box,2\n2,background,0", PLAIN),
        ("csv", "Our classes,\nclass_name,class_id\ndisc,1\nbox,2\nbackground,0", PLAIN),
        ("csv", "id,category,name\n0,void,background\n1,thing,disc\n2,thing,box", PLAIN),
        ("csv", "category\nbackground\ndisc\nbox", PLAIN),
        ("txt", "id\tname\n1\tdisc\n2\tbox\n0\tbackground", PLAIN),
        ("txt", "Class names:\n------\nbackground\ndisc\nbox", PLAIN),
        ("txt", "Survey of 2024\n1. disc\n2. box\n0. background", PLAIN),
        ("txt", "1 = disc\n2 = box\n0 = background", PLAIN),
        ("txt", "1 - disc\n2 - box\n0 - background", PLAIN),
        ("txt", "disc: 1\nbox: 2\nbackground: 0", PLAIN),
        ("json", '{"disc": {"id": 1}, "box": {"id": 2}, "background": {"id": 0}}', PLAIN),
        ("txt", "__ignore__\n_background_\ndisc\nbox", ["_background_", "disc", "box"]),
        ("txt", "road\n2 wheeler\ncar", ["road", "2 wheeler", "car"]),
        ("txt", "class A\nclass B\nclass C", ["class A", "class B", "class C"]),
        ("txt", "title\ntext\nfigure", ["title", "text", "figure"]),
    ],
)
def test_legends_as_people_write_them(suffix, text, names):
    Path(f"classes.{suffix}").write_text(text)
    ((_, legends),) = legends_in(Path(), print)
    assert legends == [dict(zip("012", names, strict=True))]


def test_a_legend_with_a_cell_too_many_is_refused():
    Path("classes.csv").write_text("id,name\n0,background\n1,forest, deciduous\n2,forest, coniferous")
    with pytest.raises(DataError, match="line 3: it has 3 cells"):
        list(legends_in(Path(), print))


def test_one_rule_for_decimal_marks_serves_cells_and_columns():
    import pyarrow.compute as pc

    texts = {
        "1,5": ["comma"],
        "1,234.5": ["point"],
        "\u22121\u202f234,5": ["comma"],
        "1,234": ["point", "comma"],
        "1,2,": [],
    }
    assert {text: numbers.fitting_marks(text) for text in texts} == texts
    for mark in ("point", "comma"):
        pattern = numbers.NumberFormat(mark).pattern
        fits = pc.match_substring_regex(list(texts), f"^{pattern}$").to_pylist()
        assert fits == [mark in marks for marks in texts.values()]
    assert numbers.parse_number("\u22121\u202f234,5", "comma") == -1234.5
    assert [numbers.NumberFormat.choose_mark({}, text) for text in ("1.234", "1,234")] == ["point", None]
    assert numbers.NumberFormat.choose_mark({"comma": 2, "point": 1}, "1.234") == "comma"


def grouped_by(columns, cells, **settings):
    """The group of each of 24 images, whose row ends with `cells(number)`."""
    for number in range(24):
        save(f"data/{number}.png", scene(0)[0])
    rows = [f"{number}.png,{number % 2},{cells(number)}" for number in range(24)]
    Path("data/labels.csv").write_text("\n".join([f"path,label,{columns}", *rows]))
    return [sample.group for sample in list_samples(Path("data/labels.csv"), [], **settings)]


def test_a_group_column_yields_to_the_patients_that_it_would_part():
    assert grouped_by("group,patient", lambda n: f"g{n % 8},p{n // 4}") == [f"p{n // 4}" for n in range(24)]
    assert grouped_by("group,patient", lambda n: f"g{n // 4},p{n // 2}") == [f"g{n // 4}" for n in range(24)]


def test_groups_in_merged_cells_are_refused_unless_the_column_is_named():
    def merged(number):
        return "" if number % 4 else f"p{number}"

    with pytest.raises(DataError, match=r"patient is empty in 18 of 24 rows.*merged"):
        grouped_by("patient", merged)
    assert grouped_by("patient", merged, group="patient")[:2] == ["p0", None]


def class_folders(folder="c{two}"):
    images(f"data/{folder}/{{n}}.png")
    return lambda tables="full", **settings: classified(basic_tables=tables == "basic", **settings)


def image_and_mask_folders():
    scenes(COUNT)
    return segmented


def coco_keypoints(folder="images", labels="data/annotations/labels.json"):
    images(f"data/{folder}/{{n}}.png")
    content = {
        "categories": [{"id": 1, "keypoints": ["nose"]}],
        "images": [{"id": n, "file_name": fill(f"{folder}/{{n}}.png", n)} for n in range(COUNT)],
        "annotations": [{"id": n, "image_id": n, "category_id": 1, "keypoints": [5, 6, 2]} for n in range(COUNT)],
    }
    Path(labels).parent.mkdir(exist_ok=True)
    Path(labels).write_text(json.dumps(content))
    return lambda data="data", **settings: by_number(
        list_figures(Path(data), None, ignore, KeypointsSettings(**settings)).figures
    )


def depth_frames(folder="depth"):
    images(f"data/{folder}/{{n}}.png")
    table("file,wrist_u,wrist_v,wrist_d", folder + "/{n}.png,5,6,400", "data/joints.csv")
    return lambda **settings: hand_frames(camera=(100, 100, 16, 16), check_joints=False, **settings)


LAYOUTS = [class_folders, image_and_mask_folders, coco_keypoints, depth_frames]


def splits_of(samples):
    return [sample.split for sample in samples]


def converted(path, suffix):
    """Replace a CSV by a packed one or by a workbook."""
    target = path.with_suffix(suffix)
    if suffix == ".csv.gz":
        target.write_bytes(gzip.compress(path.read_bytes()))
    else:
        book = openpyxl.Workbook()
        for row in csv.reader(path.read_text().splitlines()):
            book.active.append([int(cell) if cell.isdecimal() else cell for cell in row])
        book.save(target)
    path.unlink()
    return target


def flags(header, *cells):
    Path("data/meta.csv").write_text("\n".join([f"file,{header}", *(f"{n}.png,{row}" for n, row in enumerate(cells))]))


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".csv.gz"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_recipe_takes_splits_and_groups_from_a_table_in_any_format(layout, suffix):
    listed = layout()
    before = splits_and_groups(listed())
    path = table("file,split,patient,site", "{n}.png,{split},{patient},s{half}", "data/meta/images.csv")
    if suffix != ".csv":
        converted(path, suffix)
    Path("data/meta/~$images.xlsx").write_text("Excel's lock file")
    assert splits_and_groups(listed()) == (SPLITS, PATIENTS)
    assert splits_and_groups(listed(group="site"))[1] == ["s0"] * 4 + ["s1"] * 4
    assert splits_and_groups(listed(tables="basic")) == before


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_table_that_cannot_be_read_is_not_passed_over(layout):
    listed = layout()
    Path("data/splits.xls").write_bytes(b"\xd0\xcf\x11\xe0")
    with pytest.raises(DataError, match=r"splits\.xls is in the format \.xls.*move it out"):
        listed()


@pytest.mark.parametrize("suffix", [".xlsx", ".csv.gz"])
def test_the_labels_themselves_may_be_in_any_format(suffix):
    listed_frames = depth_frames("train")
    converted(Path("data/joints.csv"), suffix)
    assert [frame.uvd.tolist() for frame in listed_frames()] == [[[5, 6, 400]]] * COUNT
    path = converted(table("path,label,identity", "{n}.png,c{two},{half}", "data/train.csv"), suffix)
    assert [sample.label for sample in list_samples(path, [])] == ["c0", "c1"] * 4
    assert [sample.group for sample in identified()] == ["0"] * 4 + ["1"] * 4
    header = "scorer,me,me\nbodyparts,nose,nose\ncoords,x,y"
    converted(table(header, "train/{n}.png,5,6", "data/CollectedData_me.csv"), suffix)
    assert [figure.points.tolist() for figure in list_figures(Path("data"), None, ignore).figures] == [[[5, 6]]] * COUNT


def test_a_workbook_beside_its_csv_counts_once_unless_they_differ():
    images("data/images/{n}.png")
    converted(table("path,label", "{n}.png,c{two}"), ".xlsx")
    path = table("path,label", "{n}.png,c{two}")
    assert len(classified()) == COUNT
    edit(path, "c0", "c1")
    with pytest.raises(DataError, match="Name the table to use"):
        classified()


@pytest.mark.parametrize("layout", [class_folders, coco_keypoints, depth_frames])
def test_lists_of_splits_are_used(layout):
    listed = layout()
    table("# names", "{n}", "data/meta/train.txt", rows=range(7))
    table("", "{n}.png 1", "data/meta/test_list.txt", rows=[6, 7])
    assert splits_of(listed()) == SPLITS


def test_a_list_that_contradicts_the_folders_is_refused():
    listed = class_folders("{split}/c{two}")
    Path("data/val.txt").write_text("0.png\n1.png\n")
    with pytest.raises(DataError, match=r"val\.txt, line 1: .* val split here, and elsewhere in train"):
        listed()


@pytest.mark.parametrize("layout", [coco_keypoints, depth_frames])
def test_a_table_or_a_list_of_videos_is_used(layout):
    listed = layout("{patient}")
    Path("data/videos.csv").write_text("video,animal,split\np0,a,train\np1,a,train\np2,b,train\np3,c,test\n")
    assert splits_and_groups(listed()) == (SPLITS, list("aaaabbcc"))
    Path("data/videos.csv").unlink()
    Path("data/test.txt").write_text("p3\n")
    assert splits_of(listed()) == [None] * 6 + ["test"] * 2


@pytest.mark.parametrize("layout", [coco_keypoints, depth_frames])
def test_a_column_that_would_part_the_groups_must_be_chosen(layout):
    listed = layout("{patient}")
    table("file,session", "{n}.png,s{two}", "data/meta.csv")
    with pytest.raises(DataError, match="session cuts across the groups"):
        listed()
    assert splits_and_groups(listed(group="none"))[1] == PATIENTS
    assert splits_and_groups(listed(group="session"))[1] == ["s0", "s1"] * 4
    with pytest.raises(SettingError, match="group=ward is no column"):
        listed(group="ward")


def test_a_table_counts_beside_a_file_of_keypoints_and_for_the_test_subject():
    figures = coco_keypoints("depth")
    table("file,patient", "{n}.png,{patient}", "data/meta.csv")
    assert splits_and_groups(figures("data/annotations/labels.json"))[1] == PATIENTS
    assert splits_of(depth_frames()(test_subject="p3")) == [None] * 6 + ["test"] * 2


@pytest.mark.parametrize(
    ("header", "row", "conflict"),
    [
        ("file,split", "{n}.png,{split}", "its column split"),
        ("file,is_test", "{n}.png,{two}", "its column is_test"),
        ("file,animal_id", "{n}.png,{half}", "its column animal_id"),
        ("file,camera", "{n}.png,{two}", "its column camera"),
        ("file,pid", "{n}.png,{two}", None),
    ],
)
def test_a_table_beside_msmt17s_lists_must_agree_with_them(header, row, conflict):
    images("data/images/{n}.png")
    table("", "images/{n}.png {two}", "data/list_train.txt", rows=range(4))
    table("", "images/{n}.png {two}", "data/list_gallery.txt", rows=range(4, 8))
    before = splits_and_groups(identified())
    table(header, row, "data/meta.csv")
    assert splits_and_groups(identified(basic_tables=True)) == before
    if conflict:
        with pytest.raises(DataError, match=conflict):
            identified()
    else:
        assert splits_and_groups(identified()) == before


def test_splits_beside_a_table_of_identities_are_not_passed_over():
    images("data/images/{n}.png")
    table("path,identity", "{n}.png,{patient}")
    table("file,weather", "{n}.png,{two}", "data/notes.csv")
    assert len(identified()) == COUNT
    Path("data/test.txt").write_text("6.png\n7.png\n")
    with pytest.raises(DataError, match="the split in its name"):
        identified()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("header", "first", "last", "held_out"),
    [
        ("is_valid", "False", "True", "val"),
        ("is_test", "0", "1.0", "test"),
        ("Is Training Img", "yes", "no", "test"),
        ("validation_set", "", "x", "val"),
        ("is_train,is_val,is_test", "1,0,0", "0,1,0", "val"),
        ("split,is_test", "train,FALSE", "test,TRUE", "test"),
    ],
)
def test_true_and_false_columns_give_the_splits(layout, header, first, last, held_out):
    listed = layout()
    flags(header, *[first] * 6, last, last)
    assert splits_of(listed()) == ["train"] * 6 + [held_out] * 2


def test_a_true_and_false_column_counts_in_the_table_of_labels():
    scenes(COUNT)
    header = "image,mask,label,identity,wrist_u,wrist_v,wrist_d,is_valid"
    row = "images/{n}.png,masks/{n}.png,c{two},{patient},5,6,400,{half}"
    path = table(header, row)
    frames = hand_frames(camera=(100, 100, 16, 16), check_joints=False)
    for samples in (list_samples(path, []), segmented(), identified(), frames):
        assert splits_of(samples) == ["train"] * 4 + ["val"] * 4

    path.unlink()
    table(header, row.replace("{half}", "{two}"), "data/train.csv", rows=[0, 1, 2])
    table(header, row.replace("{half}", "0"), "data/test.csv", rows=[6, 7])
    for samples in (by_number(segmented()), identified()):
        assert splits_of(samples) == ["train", "val", "train", "test", "test"]


@pytest.mark.parametrize(
    ("header", "first", "last", "message"),
    [
        ("is_valid", "True", "False", "true in 6 of 8 rows.*call the column is_val"),
        ("test", "0", "1", "call the column is_test"),
        ("is_val,is_test", "0,0", "1,1", "line 8: is_val and is_test are true at once"),
        ("is_train,is_test", "1,0", "0,0", "line 8: none of is_train, is_test is true"),
        ("is_test", "0", "maybe", "line 8: is_test is 'maybe', not true or false"),
        ("split,is_valid", "train,0", "train,1", "line 8: the split is train, and is_valid is True"),
    ],
)
def test_an_unclear_true_and_false_column_is_refused(header, first, last, message):
    listed = coco_keypoints()
    flags(header, *[first] * 6, last, last)
    with pytest.raises(DataError, match=message):
        listed()


def test_columns_that_only_sound_like_splits_change_nothing():
    listed = coco_keypoints()
    flags("invalid,is_valid,test", *["0,1,blood"] * 6, *["1,1,urine"] * 2)
    assert splits_of(listed()) == [None] * COUNT
