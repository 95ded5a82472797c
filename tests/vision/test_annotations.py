"""The readers of shapes, and the pixels that shapes cover."""

import base64
import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio.features
import shapely
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_masks
from support.maps import noise, write_layer, write_raster

from treadle._vision.annotations import entries, geometry, map_layers
from treadle._vision.annotations.image_finder import ImageFinder
from treadle.errors import DataError, SettingError
from treadle.vision.annotations import Polygon, layer_classes, read_annotations
from treadle.vision.maps import read_place

SIZE = (40, 30)
X, Y = np.meshgrid(np.arange(40) + 0.5, np.arange(30) + 0.5)
BLOB = np.random.default_rng(0).random((30, 40)) < np.linspace(-0.5, 1.5, 40)
TRIANGLE = [[2.2, 3.1], [30.7, 5.3], [11.4, 26.9]]
RING = shapely.Polygon(
    [(2.2, 3.1), (50.7, 5.3), (41.4, 44.9), (4.1, 40.2)], [[(12.3, 12.1), (30.2, 14.6), (20.9, 30.2)]]
)


def pixels(*parts, size=SIZE):
    covered = np.zeros(size[::-1], bool)
    for part in parts:
        window, inside = part.patch(size)
        covered[window] |= inside
    return covered


def inside(points):
    return shapely.contains_xy(shapely.Polygon(points), X, Y)


def read(content, name="labels.json"):
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    (annotations,) = read_annotations(Path(name))
    return annotations


def covered(annotations):
    return [pixels(*shape.parts) for shape in annotations.images[0].shapes]


def coco(*annotations):
    return {
        "images": [{"id": 0, "file_name": "a.png", "width": 40, "height": 30}, {"id": 5, "file_name": "b.png"}],
        "categories": [{"id": 0, "name": "cat"}, {"id": 7, "name": "dog"}],
        "annotations": [{"image_id": 0, "category_id": 7} | annotation for annotation in annotations],
    }


def labelme(*shapes):
    shapes = [{"label": "dog", "shape_type": kind, "points": points, **more} for kind, points, more in shapes]
    return {"imagePath": "..\\a.png", "imageWidth": 40, "imageHeight": 30, "shapes": shapes}


def cvat(body):
    labels = "<labels><label><name>dog</name><color>#fa3253</color></label></labels>"
    return f"<annotations><meta><job>{labels}</job></meta>{body}</annotations>"


def task(*values, **annotation):
    results = [{"id": key, "original_width": 40, "original_height": 30, "value": value} for key, value in values]
    return {"data": {"img": "/data/upload/1/0a1b2c3d-my_dog.png"}, "annotations": [{"result": results, **annotation}]}


@given(st.integers(0, 10**6))
def test_a_polygon_covers_the_pixels_that_gdal_burns(seed):
    rng = np.random.default_rng(seed)
    rings = tuple(rng.uniform(-10, 50, (rng.integers(3, 9), 2)) for _ in range(rng.integers(1, 4)))
    closed = {"type": "Polygon", "coordinates": [[*ring.tolist(), ring[0].tolist()] for ring in rings]}
    assert np.array_equal(pixels(Polygon(rings)), rasterio.features.rasterize([closed], SIZE[::-1]))


def test_polygons_that_share_an_edge_through_pixel_centres_share_no_pixel():
    halves = [Polygon((np.array([(0, 0), (30, 30), corner], float),)) for corner in ((0, 30), (30, 0))]
    assert np.array_equal(pixels(halves[0]).astype(int) + pixels(halves[1]), X < 30)


def test_coco_has_polygons_boxes_and_both_kinds_of_rle():
    packed = coco_masks.encode(np.asfortranarray(BLOB))
    runs = np.diff(np.flatnonzero(np.diff(BLOB.ravel("F"), prepend=0)), prepend=0, append=BLOB.size).tolist()
    square = [20, 2, 38, 2, 38, 20, 20, 20]
    annotations = read(
        coco(
            {"segmentation": [np.ravel(TRIANGLE).tolist(), square], "bbox": [2, 2, 36, 25], "category_id": 0},
            {"segmentation": {"size": [30, 40], "counts": packed["counts"].decode()}, "iscrowd": 1},
            {"segmentation": {"size": [30, 40], "counts": runs}, "iscrowd": 1, "attributes": {"occluded": False}},
            {"segmentation": [], "bbox": [1, 2, 3, 4]},
        )
    )
    shapes = annotations.images[0].shapes
    union = inside(TRIANGLE) | inside(np.reshape(square, (4, 2)))
    assert np.array_equal(covered(annotations)[:3], [union, BLOB, BLOB])
    assert [(shape.label, shape.is_crowd) for shape in shapes[:3]] == [("cat", False), ("dog", True), ("dog", False)]
    left, top, width, height = coco_masks.toBbox(packed)
    assert [shapes[1].bounds(), shapes[3].bounds()] == [(left, top, left + width, top + height), (1, 2, 4, 6)]
    assert (annotations.ids, annotations.images[1].shapes) == ({"cat": 0, "dog": 7}, [])


def test_labelme_has_rectangles_circles_masks_and_groups():
    picture = io.BytesIO()
    Image.fromarray(BLOB[5:20, 10:30].astype(np.uint8)).save(picture, "PNG")
    annotations = read(
        labelme(
            ("rectangle", [[30, 4], [10, 12]], {}),
            ("circle", [[20, 15], [26, 23]], {}),
            ("mask", [[10, 5], [29, 19]], {"mask": base64.b64encode(picture.getvalue()).decode()}),
            ("polygon", TRIANGLE, {"group_id": 0}),
            ("point", [[1, 1]], {}),
            ("rectangle", [[0, 0], [2, 30]], {"group_id": 0}),
        )
    )
    expected = [
        (abs(X - 20) < 10) & (abs(Y - 8) < 4),
        np.hypot(X - 20, Y - 15) < 10,
        np.pad(BLOB[5:20, 10:30], ((5, 10), (10, 10))),
        inside(TRIANGLE) | (X < 2),
    ]
    assert np.array_equal(covered(annotations), expected)
    assert annotations.left_out.total() == 1


def test_cvat_turns_shapes_about_their_centres_and_its_rle_runs_along_rows():
    annotations = read(
        cvat("""<image name="a.png" subset="Train" width="40" height="30">
        <box label="dog" xtl="10" ytl="13" xbr="30" ybr="17" rotation="45" z_order="2"/>
        <ellipse label="dog" cx="20" cy="15" rx="12" ry="5" rotation="90"/>
        <mask label="dog" rle="0, 2, 2, 2" left="2" top="1" width="3" height="2" z_order="-1"/>
        <polygon label="dog" points="2.2,3.1;30.7,5.3;11.4,26.9"/><tag label="dog"/></image>"""),
        "annotations.xml",
    )
    box, oval, mask, polygon = covered(annotations)
    assert np.array_equal(box, (abs(X - 20 + Y - 15) < 10 * 2**0.5) & (abs(X - 20 - Y + 15) < 2 * 2**0.5))
    assert np.array_equal(oval, np.hypot((X - 20) / 5, (Y - 15) / 12) < 1)
    assert np.argwhere(mask).tolist() == [[1, 2], [1, 3], [2, 3], [2, 4]]
    assert np.array_equal(polygon, inside(TRIANGLE))
    assert [shape.z_order for shape in annotations.images[0].shapes] == [2, 0, -1, 0]
    assert (annotations.colours, annotations.images[0].subset) == ({"dog": (250, 50, 83)}, "Train")


def test_a_track_of_cvat_ends_where_it_is_outside():
    boxes = [f'<box frame="{frame}" outside="{frame - 3}" xtl="1" ytl="1" xbr="5" ybr="5"/>' for frame in (3, 4)]
    images = read(cvat(f'<track label="dog">{"".join(boxes)}</track>'), "annotations.xml").images
    assert [(image.name, len(image.shapes)) for image in images] == [("frame_000003", 1), ("frame_000004", 0)]


def brush(mask):
    """Label Studio's RLE: the first row's bytes one by one, and a run for each other pixel."""
    bits = f"{mask.size * 4:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    bits += f"010{mask.shape[1] * 4 - 1:08b}" + "".join(
        f"{200:08b}{0:08b}{9:08b}{255 * on:08b}" for on in mask[0].tolist()
    )
    bits += "".join(f"100{3:03b}{255 * on:08b}" for on in mask[1:].ravel().tolist())
    return np.packbits(list(map(int, bits))).tolist()


def test_label_studio_counts_in_percent_and_turns_a_box_about_its_corner():
    percentages = (np.array(TRIANGLE) / SIZE * 100).tolist()
    annotations = read(
        [
            task(
                ("a", {"x": 50, "y": 10, "width": 25, "height": 20, "rotation": 90, "rectanglelabels": ["dog"]}),
                ("b", {"x": 50, "y": 50, "radiusX": 30, "radiusY": 20, "ellipselabels": ["dog"]}),
                ("c", {"format": "rle", "rle": brush(BLOB), "brushlabels": ["dog"]}),
                ("d", {"points": percentages}),
                ("d", {"points": percentages, "labels": ["cat"]}),
                ("e", {"choices": ["blurred"]}),
            )
        ]
    )
    box = (abs(X - 17) < 3) & (abs(Y - 8) < 5)
    assert np.array_equal(
        covered(annotations), [box, np.hypot((X - 20) / 12, (Y - 15) / 6) < 1, BLOB, inside(TRIANGLE)]
    )
    assert [shape.label for shape in annotations.images[0].shapes] == ["dog", "dog", "dog", "cat"]
    image = Path("images/my dog.png")
    assert ImageFinder([image], Path()).find(annotations.images[0].name, annotations) == image


def test_only_finished_annotations_of_label_studio_are_labels():
    region = {"points": [[0, 0], [50, 0], [0, 50]], "polygonlabels": ["dog"]}
    predicted = {"data": {"image": "b.png"}, "annotations": [], "predictions": task(("a", region))["annotations"]}
    assert read([task(("a", region), was_cancelled=True), predicted]).images == []
    row = {"image": "/data/local-files/?d=new%20dogs/a.png", "annotation_id": 3}
    (image,) = read([row | {"label": [region | {"original_width": 40, "original_height": 30}]}]).images
    assert (image.name, image.shapes[0].bounds()) == ("new dogs/a.png", (0, 0, 20, 15))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (coco({"image_id": 9}), "annotation 1: its image_id, 9, is not listed"),
        (coco({"segmentation": [[1, 2, 3, 4, 5]]}), "not pairs of x and y"),
        (coco({"segmentation": [[1, 2, 3, 4, 5, float("nan")]]}), "not finite"),
        (coco({"segmentation": {"size": [30, 40], "counts": "o" * 99}}), "counts of its mask are damaged"),
        (coco({"segmentation": {"size": [30, 40], "counts": [5, 10**11]}}), "do not add up"),
        (coco({"image_id": 5, "segmentation": {"size": [10**6, 10**6], "counts": [10**12]}}), "500,000,000 pixels"),
        (labelme(("circle", [[1, 1]], {})), "shape 1: a circle has 2 points"),
        (labelme(("mask", [[1, 1], [2, 2]], {"mask": "AAAA"})), "no PNG"),
        ([task(("a", {"rle": brush(BLOB)[:50]}))], "task 1: the rle of a brush is cut short"),
        ('{"annotations": [', "line 1, column 18"),
        ('{"shapes": ' + "[" * 10**5, "nested too deeply"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><annotations>&b;</annotations>', "DOCTYPE"),
        (cvat('<image name="a"><box xtl="1"/></image>'), "image 1: it has no 'ytl'"),
        ({"type": "FeatureCollection", "features": [{"geometry": {"type": "Blob"}}]}, "feature 1"),
        ({"type": "FeatureCollection", "features": [], "crs": {"properties": {"name": "x"}}}, "no known coordinate"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_entry(content, message):
    with pytest.raises(DataError, match=message):
        read(content, "labels.xml" if str(content).startswith("<") else "labels.json")


def test_files_features_and_polygons_have_limits(monkeypatch):
    monkeypatch.setattr(geometry, "MAX_CROSSINGS", 10)
    with pytest.raises(ValueError, match="Simplify"):
        pixels(Polygon((np.array(TRIANGLE),)))
    monkeypatch.setattr(map_layers, "MAX_FEATURES", 1)
    with pytest.raises(DataError, match="over 1 features"):
        read_annotations(write_layer("a.shp", [RING] * 3, id=[1, 2, 3]))
    monkeypatch.setattr(entries, "MAX_FILE_BYTES", 10)
    with pytest.raises(DataError, match="over the limit"):
        read(coco())


@pytest.mark.parametrize(("name", "text"), [("a.json", "{broken"), ("a.json", "[1]"), ("a.xml", "<annotation/>")])
def test_other_files_are_passed_over(name, text):
    Path(name).write_text(text)
    assert read_annotations(Path(name)) == []


@pytest.mark.parametrize("suffix", [".geojson", ".shp", ".gpkg"])
@pytest.mark.parametrize(
    ("crs", "declare"),
    [("EPSG:4326", True), ("EPSG:3857", True), ("EPSG:3433", True), ("EPSG:4326", False), ("EPSG:32615", False)],
)
def test_a_layer_in_any_projection_covers_the_same_pixels_and_keeps_its_hole(suffix, crs, declare):
    place = read_place(write_raster("a.tif", noise()))
    (layer,) = read_annotations(write_layer(f"a{suffix}", [RING], crs, declare or suffix == ".gpkg", label=["été"]))
    expected = rasterio.features.rasterize([RING], (48, 64))
    assert np.array_equal(pixels(*layer.on_raster(place).values(), size=place.size), expected)
    assert layer.fields == {"label": ["été"]}


def test_a_shapefile_must_be_whole_and_be_one():
    path = write_layer("a.shp", [RING] * 2, id=[1, 2])
    whole = path.read_bytes()
    for content, message in ((whole[:-30], "cut short"), (b"<OGRVRTDataSource/>", "no .shp file")):
        path.write_bytes(content)
        with pytest.raises(DataError, match=message):
            read_annotations(path)
    path.write_bytes(whole)
    Path("a.dbf").unlink()
    with pytest.raises(DataError, match=r"lacks its a\.dbf"):
        read_annotations(path)


def test_without_the_extra_only_maps_are_refused(monkeypatch):
    path = write_layer("a.geojson", [RING])
    triangle = inside(TRIANGLE)
    for package in ("rasterio", "shapely", "pyogrio", "pyproj"):
        monkeypatch.setitem(sys.modules, package, None)
    assert np.array_equal(covered(read(labelme(("polygon", TRIANGLE, {})))), [triangle])
    with pytest.raises(SettingError, match=r"pip install 'treadle\[geo\]'"):
        read_annotations(path)


def classes(class_field="auto", **fields):
    (layer,) = read_annotations(write_layer("a.geojson", [RING] * 6, **fields))
    found = layer_classes([layer], class_field)
    return "".join(label or "-" for label in found.labels.get(layer, ())), found.ids, bool(found.conflict)


def test_the_class_is_found_among_the_attributes():
    assert classes(id=range(6), Class_Name="aabbcc") == ("aabbcc", {}, False)
    assert classes(id=[4, 4, 4, 9, 9, 9], label="aaabba") == ("aaabbb", {"a": 4, "b": 9}, True)
    assert classes("label", id=[4, 4, 4, 9, 9, 9], label="aaabba") == ("aaabba", {"a": 4, "b": 9}, False)
    assert classes(gridcode=[1.0, 2, 2, None, 1, 1]) == ("122-11", {"1": 1, "2": 2}, False)
    assert classes(id=range(6), name=["x", "", "x", "", "", "x"], cut=[0, 1] * 3) == ("", {}, False)
    with pytest.raises(DataError, match="class_field='Nutzung'"):
        classes(Nutzung="aabbcc")
    with pytest.raises(SettingError, match="which has Nutzung"):
        classes("Nutzen", Nutzung="aabbcc")
