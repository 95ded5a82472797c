"""Each format of boxes is read as its tools mean it."""

import base64
from collections import Counter
from pathlib import Path

import av
import pytest
from PIL import Image
from support.box_labels import BOUNDS, SIZE, YOLO_BOX, coco, images, listed, voc, voc_object, write, yolo
from support.paths import SHARED_DATA

from treadle.errors import DataError, SettingError

CAT = [("cat", BOUNDS)]


# YOLO


@pytest.mark.parametrize(
    "line",
    [
        f"0 {YOLO_BOX}",
        f"\ufeff0.0\t{YOLO_BOX}  \r\n\r\n",
        "0.000000e+00 2e-1 0.25 0.2 0.3",
        "0 0,2 0,25 0,2 0,3",
        "0,0.2,0.25,0.2,0.3",
        f"0 {YOLO_BOX} 0.93",
        f"0 {YOLO_BOX} 17",
        "0 0.2 0.1 0.3 0.25 0.2 0.4 0.1 0.25 0.93",
        "0 0.2 0.1 0.3 0.25 0.2 0.4 0.1 0.25 17",
        "0 0.1 0.1 0.3 0.2 0.2 0.4",
        "0 0.2 0.1 0.3 0.25 0.2 0.4 0.1 0.25",
        f"0 {YOLO_BOX} 0.9 0.9 2",
        f"0 {YOLO_BOX} 0.9 0.9 2 0 0 0",
    ],
)
def test_a_yolo_line_is_a_box_a_polygon_a_turned_box_or_a_pose(line):
    yolo("data/images/a.png", text=line)
    assert listed().boxes == {"images/a.png": [("0", BOUNDS)]}


def test_many_small_turned_boxes_are_no_poses():
    yolo("data/a.png", text="0 0.5 0.5 0.55 0.5 0.55 0.6 0.5 0.6\n" * 20)
    assert listed().boxes == {"a.png": [("0", (100, 50, 110, 60))] * 20}


def test_kpt_shape_tells_poses_without_flags_from_polygons():
    yolo("data/images/a.png", text=f"0 {YOLO_BOX} 0.9 0.9 0.5 0.5")
    write("data/data.yaml", "names: [cat]\nkpt_shape: [2, 2]")
    assert listed().boxes == {"images/a.png": CAT}


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("data.yaml", "names: [dog, no, cat]"),
        ("data.yaml", "names:\n  2: cat\n  '0': dog\n  1: no"),
        ("obj.names", "dog\nno\ncat\n"),
        ("labels/classes.txt", "dog\r\nno\r\ncat"),
        ("images/_darknet.labels", "dog\nno\ncat"),
    ],
)
def test_yolo_names_come_from_any_of_its_tools_files(file, text):
    yolo("data/images/a.png", text=f"2 {YOLO_BOX}")
    write(f"data/{file}", text)
    found = listed()
    assert (found.classes, found.class_ids, found.boxes) == (["dog", "no", "cat"], [0, 1, 2], {"images/a.png": CAT})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 40 25 40 30", "a.txt, line 1.*Divide pixels"),
        (f"0 {YOLO_BOX}\n0 0.5 0.5", "a.txt, line 2.*not a class's number and a box"),
        (f"0 {YOLO_BOX}\n0 nan 0.5 0.1 0.1", "a.txt, line 2"),
        (f"1 {YOLO_BOX}", "a.txt has the class 1, for which .*data.yaml has no name"),
    ],
)
def test_a_wrong_yolo_line_is_refused(text, message):
    yolo("data/images/a.png", text=text)
    write("data/data.yaml", "names: [cat]")
    with pytest.raises(DataError, match=message):
        listed()


def test_two_lists_of_names_must_agree():
    yolo("data/images/a.png", "data/more/b.png")
    write("data/labels/classes.txt", "cat\ndog")
    write("data/more/classes.txt", "dog\ncat")
    with pytest.raises(DataError, match="different names"):
        listed()


def test_namesakes_in_other_splits_keep_their_own_labels():
    yolo("data/images/train/1.png")
    yolo("data/images/val/1.png", text=f"1 {YOLO_BOX}")
    assert listed().boxes == {"images/train/1.png": [("0", BOUNDS)], "images/val/1.png": [("1", BOUNDS)]}


def test_labels_whose_image_is_gone_do_not_pass_to_a_namesake_in_another_split():
    yolo("data/train/images/1.png", "data/train/images/2.png", "data/valid/images/3.png")
    write("data/valid/labels/1.txt", f"1 {YOLO_BOX}")
    found = listed()
    assert found.boxes["train/images/1.png"] == [("0", BOUNDS)]
    assert "1 labelled image(s) are not here" in found.said


def test_shares_are_of_the_upright_image():
    exif = Image.Exif()
    exif[274] = 6
    images("data/a.jpg", size=SIZE[::-1], exif=exif)
    write("data/a.txt", f"0 {YOLO_BOX}")
    assert listed().boxes == {"a.jpg": [("0", BOUNDS)]}


# COCO


def test_coco_keeps_crowds_areas_and_image_ids_and_takes_a_missing_box_from_the_outline():
    images("data/a.png")
    outline = {"bbox": [], "segmentation": [[20, 10, 60, 10, 60, 40]], "area": 600}
    coco("data/a.json", [{"file_name": "a.png", "id": 0}], [outline, {"iscrowd": 1}, {"ignore": 1}])
    (scene,) = listed().scenes
    assert scene.image_id == 0
    assert scene.boxes == (
        ("cat", BOUNDS, "object", 600),
        ("cat", BOUNDS, "crowd", None),
        ("cat", BOUNDS, "difficult", None),
    )


def test_roboflows_coco_has_its_splits_in_folders_and_a_category_that_is_no_class():
    for split in ("train", "valid"):
        images(f"data/{split}/a.png")
        coco(f"data/{split}/_annotations.coco.json", ["a.png"], [{"category_id": 1}], [(0, "pets"), (1, "cat")])
    found = listed()
    assert (found.classes, found.class_ids) == (["cat"], [1])
    assert found.splits == {"train/a.png": "train", "valid/a.png": "val"}


def test_a_file_in_a_folder_of_annotations_finds_the_images_beside_that():
    images("data/train2017/a.png")
    path = coco("data/annotations/instances_train2017.json", ["a.png", "gone.png"])
    found = listed(path)
    assert found.boxes == {"train2017/a.png": CAT}
    assert "1 labelled image(s) are not here" in found.said


def test_labels_for_another_size_are_refused_until_a_setting_decides():
    images("data/a.png", size=(100, 50))
    images("data/b.png")
    coco("data/a.json", ["a.png", "b.png"], [{"area": 400}, {"image_id": 1}])
    with pytest.raises(DataError, match=r"200 x 100, and data/a\.png is 100 x 50.*other_size=scale"):
        listed()
    assert listed(other_size="scale").scenes[0].boxes == (("cat", (10, 5, 30, 20), "object", 100),)
    assert listed(other_size="ignore").boxes["a.png"] == CAT
    assert listed(skip_bad=True, unlabelled="background").boxes == {"b.png": CAT}


# VOC


def test_voc_counts_from_one_and_has_difficult_objects_and_parts():
    images("data/JPEGImages/a.png")
    part = "<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox></part>"
    hard = voc_object(corners=(1, 1, 200, 100), more="<difficult>1</difficult>")
    voc("data/Annotations/a.xml", voc_object(more=part), hard)
    assert [box[:3] for box in listed().scenes[0].boxes] == [
        ("cat", BOUNDS, "object"),
        ("cat", (0, 0, 200, 100), "difficult"),
    ]


def test_voc_from_a_tool_that_writes_zero_counts_from_zero():
    images("data/a.png", "data/b.png")
    voc("data/a.xml", voc_object(corners=BOUNDS))
    voc("data/b.xml", voc_object(corners=(0, 5, 9, 9)))
    assert listed().boxes["a.png"] == CAT


def test_a_voc_file_goes_by_its_own_name_and_then_by_the_one_inside():
    images("data/a.png", "data/b.png")
    voc("data/a.xml", voc_object(), name="b.png")
    voc("data/other.xml", voc_object("dog"), name="b.png")
    assert listed().boxes == {"a.png": CAT, "b.png": [("dog", BOUNDS)]}


@pytest.mark.parametrize("size", [(0, 0), (100, 200), (30, 30), (500, 375), ("Unspecified", "")])
def test_the_size_in_a_voc_file_may_lie(size):
    images("data/a.png")
    voc("data/a.xml", voc_object(), size=size)
    assert listed().boxes == {"a.png": CAT}


def test_the_size_in_a_voc_file_is_believed_if_the_boxes_need_it_or_the_photo_is_turned():
    images("data/a.png", size=(50, 25))
    voc("data/a.xml", voc_object())
    exif = Image.Exif()
    exif[274] = 6
    images("turned/a.jpg", exif=exif)
    voc("turned/a.xml", voc_object())
    for data in ("data", "turned"):
        with pytest.raises(DataError, match="is for an image of 200 x 100"):
            listed(data)


# CSV


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("image_path,xmin,ymin,xmax,ymax,label\na.png,20,10,60,40,cat", {}),
        ("filename,width,height,class,xmin,ymin,xmax,ymax\na.png,200,100,cat,20,10,60,40", {}),
        ("ImageID,LabelName,Confidence,XMin,XMax,YMin,YMax\na,cat,1,0.1,0.3,0.1,0.4", {}),
        ("label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\ncat,20,10,40,30,a.png", {}),
        ("Boxes\n\nFile;Left;Top;Width;Height;Species\nC:\\me\\a.png;20,0;10;40;30;cat", {}),
        ("image,x_center,y_center,w,h,class\na.png,0.2,0.25,0.2,0.3,cat", {}),
        ("id,file,x1,y1,x2,y2,name\n1,a.png,60,40,20,10,cat", {}),
        ("image,x,y,w,h,class\na.png,40,25,40,30,cat", {"box_layout": "cxcywh"}),
        ('image_id,width,height,bbox,label\na,200,100,"[20.0, 10.0, 40.0, 30.0]",cat', {"box_layout": "xywh"}),
        ("a.png,10,20,40,60,cat", {"box_layout": "yxyx"}),
        ("image,xmin,ymin,xmax,ymax,label\na.png,10,10,30,40,cat", {"box_units": "percent"}),
    ],
)
def test_tables_of_boxes(text, settings):
    images("data/images/a.png")
    write("data/boxes.csv", text)
    found = listed(**settings)
    assert (found.format, found.boxes) == ("CSV", {"images/a.png": CAT})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,x,y,width,height\na.png,20,10,40,30", "x, y, width, height.*box_layout="),
        ('image,bbox\na.png,"20 10 40 30"', "box_layout="),
        ("a.png,20,10,60,40,cat", "box_layout="),
        ("image,xmin,ymin,xmax,ymax" + "\na.png,50,50,20,20" * 3, "may be a size.*box_layout="),
        ("image,xmin,ymin,xmax,ymax" + "\na.png,10.5,10,30,99" * 10, "box_units=percent"),
        ("image,xmin,ymin,xmax,ymax\na.png,20,,60,40", "line 2: a box has four numbers"),
        ("image,xmin,ymin,xmax,ymax\na.png,20,ten,60,40", "line 2, column 3"),
        (
            "image,x1,y1,x2,y2,animal" + "\na.png,2,1,9,9,cat\na.png,2,1,9,9,dog" * 2,
            "'animal' may hold the boxes' classes",
        ),
        ("image,xmin,ymin,xmax,ymax\n,20,10,60,40", "line 2: it names no image"),
    ],
)
def test_an_unclear_table_is_refused(text, message):
    images("data/a.png", size=(400, 300))
    write("data/boxes.csv", text)
    with pytest.raises(DataError, match=message):
        listed()


def test_a_table_gives_ids_splits_and_groups_but_no_groups_that_vary_within_an_image():
    images("data/a.png", "data/b.png")
    rows = ["a.png,cat,7,1,north,train", "./a.png,cat,7,2,north,train", "b.png,dog,3,3,south,valid"]
    header = "file,label,class_id,animal_id,site,split,xmin,ymin,xmax,ymax"
    write("data/boxes.csv", "\n".join([header, *(f"{row},20,10,60,40" for row in rows)]))
    found = listed()
    assert (found.classes, found.class_ids, found.boxes["a.png"]) == (["dog", "cat"], [3, 7], CAT * 2)
    assert (found.splits, found.groups) == ({"a.png": "train", "b.png": "val"}, {"a.png": "north", "b.png": "south"})
    assert listed(group="site").groups == found.groups
    with pytest.raises(SettingError, match="about single boxes"):
        listed(group="animal_id")
    assert listed(group="none").groups == {"a.png": None, "b.png": None}


# LabelMe, CVAT and Label Studio


def test_labelme_has_corners_in_any_order_circles_pieces_and_embedded_images():
    images("a.png")
    shapes = [
        {"label": "cat", "shape_type": "rectangle", "points": [[60, 10], [20, 40]]},
        {"label": "ball", "shape_type": "circle", "points": [[50, 50], [56, 58]]},
        {"label": "dog", "shape_type": "rectangle", "points": [[20, 10], [30, 20]], "group_id": 0},
        {"label": "dog", "shape_type": "polygon", "points": [[50, 30], [60, 30], [60, 40]], "group_id": 0},
        {"label": "nose", "shape_type": "point", "points": [[5, 5]]},
    ]
    embedded = base64.b64encode(Path("a.png").read_bytes()).decode()
    write("data/a.json", {"imagePath": "a.png", "imageData": embedded, "shapes": shapes})
    found = listed()
    assert found.boxes == {"a.png": [*CAT, ("ball", (40, 40, 60, 60)), ("dog", BOUNDS)]}
    assert "1 points and lines" in found.said


def test_a_cvat_box_turns_about_its_centre():
    images("data/images/a.png")
    box = '<box label="cat" xtl="25" ytl="5" xbr="55" ybr="45" rotation="90"/>'
    write(
        "data/annotations.xml", f'<annotations><image name="a.png" width="200" height="100">{box}</image></annotations>'
    )
    assert listed().boxes == {"images/a.png": CAT}


def cvat_tracks(folder, source):
    boxes = [f'<box frame="{n}" outside="{int(n == 2)}" xtl="20" ytl="10" xbr="60" ybr="40"/>' for n in (1, 2, 4)]
    meta = f"<meta><task><source>{source}</source></task></meta>"
    write(f"{folder}/annotations.xml", f'<annotations>{meta}<track label="cat">{"".join(boxes)}</track></annotations>')


def test_cvat_tracks_end_where_they_are_outside_and_each_video_is_a_group():
    for name in ("one", "two"):
        images(*(f"data/{name}/images/frame_{number:06d}.PNG" for number in range(6)))
        cvat_tracks(f"data/{name}", f"{name}.mp4")
    found = listed()
    assert list(found.boxes.values()) == [CAT, [], [], CAT] * 2
    assert list(found.groups.values()) == ["one"] * 4 + ["two"] * 4
    assert "4 image(s) have no labels" in found.said


def test_a_frame_that_was_deleted_within_a_cvat_track_is_no_background():
    images(*(f"data/frame_{number:06d}.png" for number in range(4)))
    boxes = "".join(f'<box frame="{number}" xtl="20" ytl="10" xbr="60" ybr="40"/>' for number in (0, 1, 3))
    write("data/annotations.xml", f'<annotations><track label="cat">{boxes}</track></annotations>')
    assert listed().boxes == {f"frame_00000{number}.png": CAT for number in (0, 1, 3)}


def cvat_image(name, has_box=True, more=""):
    box = '<box label="cat" xtl="20" ytl="10" xbr="60" ybr="40"/>' * has_box
    return f'<image name="{name}" width="200" height="100" {more}>{box}</image>'


def test_the_videos_of_a_cvat_project_are_groups():
    names = {"frame_000000": 7, "frame_000001": 7, "frame_000000_1": 8}
    images(*(f"data/images/default/{name}.png" for name in names))
    tasks = "".join(f"<task><id>{n}</id><mode>interpolation</mode><source>{n}.mp4</source></task>" for n in (7, 8))
    entries = "".join(cvat_image(name, more=f'task_id="{task}"') for name, task in names.items())
    write("data/a.xml", f"<annotations><meta><project><tasks>{tasks}</tasks></project></meta>{entries}</annotations>")
    assert {Path(name).stem: group for name, group in listed().groups.items()} == {
        name: f"{task}.mp4" for name, task in names.items()
    }


@pytest.mark.parametrize("export", ["for video", "for images"])
def test_cvat_finds_its_frames_in_the_video_itself(export):
    cvat_tracks("data", "clip.mp4")
    if export == "for images":
        entries = "".join(cvat_image(f"frame_{number:06d}", number in (1, 4)) for number in range(1, 5))
        write(
            "data/annotations.xml",
            f"<annotations><meta><job><mode>interpolation</mode></job></meta>{entries}</annotations>",
        )
    with av.open("data/clip.mp4", "w") as container:
        stream = container.add_stream("mpeg4", 25, width=SIZE[0], height=SIZE[1])
        for frame in [*(av.VideoFrame.from_image(Image.new("RGB", SIZE)) for _ in range(6)), None]:
            container.mux(stream.encode(frame))
    assert listed().boxes == {f"clip.mp4/00000{n}": boxes for n, boxes in enumerate([CAT, [], [], CAT], 1)}


def test_label_studio_turns_about_a_corner_in_pixels_and_has_only_finished_annotations():
    images("data/my_cat.png", size=(400, 200))
    images("data/b.png", "data/c.png")
    value = {"x": 30, "y": 10, "width": 15, "height": 40, "rotation": 90, "rectanglelabels": ["cat"]}
    result = [{"original_width": 200, "original_height": 100, "value": value}]
    tasks = [
        {"data": {"image": "/data/upload/1/0a1b2c3d-my_cat.png"}, "annotations": [{"result": result}]},
        {"data": {"image": "b.png"}, "annotations": [{"result": result, "was_cancelled": True}]},
        {"data": {"image": "c.png"}, "annotations": [], "predictions": [{"result": result}]},
    ]
    write("data/export.json", tasks)
    assert listed().boxes == {"my_cat.png": [("cat", (40, 20, 120, 80))]}


@pytest.mark.parametrize("uploaded", ["0a1b2c3d-my_cat", "0a1b2c3d__my_cat"])
def test_label_studios_other_formats_find_the_images_that_were_uploaded(uploaded):
    images("yolo/my cat.png", "coco/my cat.png")
    write(f"yolo/labels/{uploaded}.txt", f"0 {YOLO_BOX}")
    write("yolo/classes.txt", "cat")
    coco("coco/result.json", [f"/data/upload/1/{uploaded}.png"])
    assert listed("yolo").boxes == listed("coco").boxes == {"my cat.png": CAT}


def test_only_label_studios_own_prefix_is_dropped_from_a_name():
    images("data/0a1b2c3d-a.png", "data/b.png", "data/3f2a9b1c-c.png")
    names = ["0a1b2c3d-a.png", "ffff0000-a.png", "20240131-b.png", "ffff0000-3f2a9b1c-c.png"]
    coco("data/result.json", names, [{}, {"image_id": 2}, {"image_id": 3}])
    assert listed().boxes == {"0a1b2c3d-a.png": CAT, "3f2a9b1c-c.png": CAT}


# Any format


def test_a_name_may_be_quoted_as_in_an_address():
    images("data/a b.png")
    write("data/export.csv", "image,xmin,ymin,xmax,ymax,label\na%20b.png,20,10,60,40,cat")
    assert listed().boxes == {"a b.png": CAT}


def test_without_a_stated_size_boxes_for_larger_or_unturned_images_are_refused():
    images("data/a.png", size=(50, 50))
    write("data/a.csv", "file,x1,y1,x2,y2\na.png,2,1,9,9" + "\na.png,120,10,160,40" * 3)
    with pytest.raises(DataError, match=r"3 of the 4 boxes lie outside.*other_size=ignore"):
        listed()
    assert len(listed(other_size="ignore").boxes["a.png"]) == 1

    exif = Image.Exif()
    exif[274] = 6
    images("turned/a.jpg", exif=exif)
    write("turned/a.csv", "file,x1,y1,x2,y2\na.jpg,20,10,160,40")
    with pytest.raises(DataError, match=r"is for an image of 200 x 100.*EXIF"):
        listed("turned")


def test_files_with_the_same_boxes_and_other_classes_must_be_chosen():
    images("data/a.png")
    coco("data/v1.json", ["a.png"])
    coco("data/v2.json", ["a.png"], categories=[(1, "dog")])
    with pytest.raises(DataError, match="Say which files to use"):
        listed()


def test_a_yolo_folder_that_is_mostly_without_label_files_may_be_unfinished():
    yolo("data/a.png")
    images("data/b.png", "data/c.png")
    with pytest.raises(DataError, match=r"2 of the 3 images have no label file.*unlabelled=skip"):
        listed()
    assert (len(listed(unlabelled="skip").scenes), len(listed(unlabelled="background").scenes)) == (1, 3)
    write("data/train.txt", "a.png")
    assert list(listed().boxes) == ["a.png"]


def test_a_test_split_whose_labels_are_withheld_is_not_scored():
    images("data/a.png", "data/b.png")
    coco("data/train.json", ["a.png"])
    coco("data/test.json", ["b.png"], [])
    assert listed().splits == {"a.png": "train"}
    assert listed(unlabelled="background").splits == {"a.png": "train", "b.png": "test"}


def test_boxes_without_an_area_are_dropped_and_counted_and_others_are_cut_to_the_image():
    images("data/a.png")
    boxes = [[5, 5, 0, 0], [5, 5, 0.5, 20], [5, 5, 1, 1], [50, 50, -20, -20], [300, 5, 9, 9], [-10, 90, 30, 30]]
    coco("data/a.json", ["a.png"], [{"bbox": box} for box in boxes])
    found = listed()
    assert found.boxes == {"a.png": [("cat", (0, 90, 20, 100))]}
    assert "5 box(es) are a point" in found.said
    assert "1 box(es) reach beyond" in found.said


EMPTY_LABELS = {
    "YOLO": lambda: (write("data/a.txt", f"0 {YOLO_BOX}"), write("data/b.txt")),
    "COCO": lambda: coco("data/a.json", ["a.png", "b.png"], [{}]),
    "VOC": lambda: (voc("data/a.xml", voc_object()), voc("data/b.xml")),
    "CSV": lambda: write("data/a.csv", "file,x1,y1,x2,y2\na.png,20,10,60,40\nb.png,,,,\nb.png,0,0,0,0"),
}


@pytest.mark.parametrize("name", EMPTY_LABELS)
def test_reported_fault_4_images_without_objects_are_listed_as_background(name):
    images("data/a.png", "data/b.png", "data/c.png")
    EMPTY_LABELS[name]()
    found = listed()
    assert (found.format, len(found.boxes["a.png"]), found.boxes["b.png"]) == (name, 1, [])
    assert ("c.png" in found.boxes) == (name == "YOLO")
    assert "data/c.png" in found.said
    assert listed(unlabelled="background").boxes["c.png"] == []
    assert "c.png" not in listed(unlabelled="skip").boxes


def test_a_yolo_folder_without_any_labels_is_no_background():
    yolo("data/train/images/a.png")
    images("data/test/images/b.png")
    assert list(listed().boxes) == ["train/images/a.png"]


def test_a_converted_copy_is_passed_over_and_other_labels_must_be_chosen():
    yolo("data/a.png")
    voc("data/a.xml", voc_object())
    assert listed().boxes == {"a.png": CAT}
    voc("data/a.xml", voc_object(), voc_object())
    with pytest.raises(DataError, match=r"label_files='\*\.xml'"):
        listed()
    assert listed(label_files="*.xml").boxes == {"a.png": CAT * 2}
    assert listed(label_files="*.txt").format == "YOLO"


def test_a_broken_image_is_listed_for_the_recipe_to_report():
    yolo("data/a.png", "data/b.png")
    write("data/b.png", "broken")
    assert listed().boxes == {"a.png": [("0", BOUNDS)], "b.png": []}


def test_a_folder_without_labels_is_refused():
    images("data/a.png")
    write("data/a.txt", "A photo of 2 cats.")
    with pytest.raises(DataError, match="holds no images with boxes"):
        listed()


def test_classes_picks_among_names_and_names_numbers():
    yolo("data/a.png", text=f"0 {YOLO_BOX}\n2 {YOLO_BOX}")
    named = listed(classes=("dog", "bird", "cat"))
    assert (named.classes, named.class_ids) == (["dog", "cat"], [0, 2])
    write("data/classes.txt", "dog\nbird\ncat")
    picked = listed(classes=("Cat",))
    assert (picked.classes, picked.class_ids, picked.boxes) == (["cat"], [2], {"a.png": CAT})
    with pytest.raises(SettingError, match="'cow'"):
        listed(classes=("cat", "cow"))


def test_other_data_is_mapped_onto_a_runs_classes_by_name_or_else_by_number():
    known = {"classes": ["big dog", "cat"], "class_ids": [3, 7], "format": "YOLO"}
    images("data/a.png")
    categories = [(3, "CAT"), (7, "Big_Dog"), (9, "cow")]
    coco("data/a.json", ["a.png"], [{"category_id": number} for number, _ in categories], categories)
    found = listed(known=known)
    assert (found.classes, found.class_ids) == (["big dog", "cat"], [3, 7])
    assert found.boxes == {"a.png": [*CAT, ("big dog", BOUNDS)]}
    assert "1 cow" in found.said
    yolo("numbers/a.png", text=f"7 {YOLO_BOX}")
    assert listed("numbers", known).boxes == {"a.png": CAT}
    with pytest.raises(DataError, match="None of the classes"):
        listed(known={"classes": ["fish"], "class_ids": [3], "format": "COCO"})


@pytest.mark.parametrize(
    "settings", [{}, {"classes": ("2",)}, {"classes": ("dog", "bird", "cat")}, {"classes": ("2", "1", "0")}]
)
def test_a_runs_own_data_reads_the_same_with_its_facts(settings):
    yolo("data/a.png", text=f"0 {YOLO_BOX}\n2 0.5 0.5 0.1 0.1")
    first = listed(**settings)
    known = {"classes": first.classes, "class_ids": first.class_ids, "format": first.format}
    assert listed(known=known, **settings).scenes == first.scenes


def test_yolos_numbers_are_not_taken_for_those_of_another_format():
    known = {"classes": ["cat", "dog"], "class_ids": [1, 2], "format": "COCO"}
    yolo("data/a.png", text=f"1 {YOLO_BOX}")
    with pytest.raises(DataError, match="may number the classes differently"):
        listed(known=known)
    assert listed(known=known | {"classes": ["cat"], "class_ids": [4]}).boxes == {"a.png": CAT}
    write("data/classes.txt", "cat\ndog")
    assert listed(known=known).boxes == {"a.png": [("dog", BOUNDS)]}

    images("named/a.png")
    coco("named/a.json", ["a.png"])
    with pytest.raises(DataError, match="may number the classes differently"):
        listed("named", {"classes": ["0", "1"], "class_ids": [0, 1], "format": "YOLO"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings", "counts"),
    [
        ("aquarium", {"shared_groups": True}, {"train": (448, 3323), "val": (127, 909), "test": (63, 582)}),
        ("bccd", {}, {"train": (205, 2804), "val": (87, 1137), "test": (72, 945)}),
        ("formats/trees", {}, {None: (2, 340)}),
    ],
)
def test_real_data_sets(name, settings, counts):
    if not (SHARED_DATA / name).exists():
        pytest.skip("needs the data set")
    scenes = listed(SHARED_DATA / name, **settings).scenes
    num_images = Counter(scene.split for scene in scenes)
    num_boxes = Counter(scene.split for scene in scenes for _ in scene.boxes)
    assert {split: (num_images[split], num_boxes[split]) for split in num_images} == counts
