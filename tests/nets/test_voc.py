"""Pascal VOC folders, as labelling tools write them."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from shoehorn.convert import DataError, read_picture
from shoehorn.nets._detection.data.annotation import read_annotation
from shoehorn.nets._detection.data.examples import fingerprint, read_listed, read_split
from shoehorn.nets._detection.data.folder import VocFolder
from shoehorn.nets._detection.data.splits import (
    default_test_split,
    default_train_split,
    holding_out,
)


def box(*corners):
    tags = "xmin", "ymin", "xmax", "ymax"
    inside = "".join(f"<{tag}>{own}</{tag}>" for tag, own in zip(tags, corners, strict=False))
    return f"<bndbox>{inside}</bndbox>"


def thing(name="cat", corners=(2, 3, 10, 12), more=""):
    return f"<object>{more}<name>{escape(name)}</name>{box(*corners)}</object>"


def xml(*parts):
    return f"<annotation>\r\n{''.join(parts)}\r\n</annotation>\r\n"


def make(root, files):
    """Without a text, an annotation has an object that is named by its own path."""
    if isinstance(files, str):
        files = dict.fromkeys(files.split(","))
    for name, text in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None and path.suffix.lower() != ".xml":
            Image.new("L", (40, 30)).save(path)
        else:
            text = xml(thing(name)) if text is None else text
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return root


def pairs(root, split="all"):
    return [
        (*own.names, str(own.image.relative_to(root))) for own in read_split(VocFolder(root), split)
    ]


@pytest.mark.parametrize(
    ("files", "others"),
    [
        ("Annotations/a.xml,JPEGImages/a.jpg", "SegmentationClass/a.png"),
        ("VOC2007/Annotations/a.xml,VOC2007/JPEGImages/a.jpg", "__MACOSX/VOC2007/a.xml"),
        ("a b.xml,a b.png", "._a b.xml,.idea/b.xml,b.jpg"),
        ("annotations/IMG_1.XML,images/img_1.JPEG", "c.png"),
        ("Annotations/x/1.xml,JPEGImages/x/1.jpg,Annotations/y/1.xml,JPEGImages/y/1.jpg", "1.jpg"),
        ("test/1_jpg.rf.0a.xml,test/1_jpg.rf.0a.jpg,train/1.xml,train/1.bmp", "test/1.png"),
        ("a.jpg.xml,a.jpg,a.png.xml,a.png", "b.jpg"),
        ("marks/e\u0301.xml,photos/é.webp", "b.jpg"),
    ],
)
def test_each_annotation_finds_its_image(tmp_path, files, others):
    make(tmp_path, f"{files},{others}")
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    assert ",".join(map(",".join, pairs(tmp_path))) == files


def test_a_filename_counts_only_where_the_annotations_own_name_leaves_a_doubt(tmp_path):
    claims = {
        "a": "<filename>b.jpg</filename>",
        "b": "<filename>b.png</filename>",
        "c": "<filename> photo.JPG </filename>",
        "d": r"<filename>gone.jpg</filename><path>C:\Users\me\other.jpg</path>",
    }
    make(tmp_path, {f"{name}.xml": xml(claim) for name, claim in claims.items()})
    make(tmp_path, "a.jpg,b.jpg,b.png,photo.jpg,other.jpg")
    assert pairs(tmp_path) == [("a.jpg",), ("b.png",), ("photo.jpg",), ("other.jpg",)]


def test_links_are_followed_but_not_in_circles(tmp_path):
    root = make(tmp_path, "set/Annotations/a.xml,disk/a.jpg") / "set"
    links = {"JPEGImages": "../disk", "images": "JPEGImages", "up": "..", "labels": "Annotations"}
    for name, target in (links | {"../disk/back": "../set", "dead.xml": "gone"}).items():
        (root / name).symlink_to(target)
    assert pairs(root) == [("set/Annotations/a.xml", "images/a.jpg")]


@pytest.mark.parametrize(
    ("files", "splits"),
    [
        ("trainval.txt,train.txt,val.txt,test.txt,cat_train.txt", ("trainval", "test")),
        ("trainval.txt,train.txt,val.txt", ("train", "val")),
        ("Train.txt,Validation.txt", ("train", "validation")),
        ("default.txt", ("default", None)),
        ("train/b.xml,valid/b.xml,test/b.xml", ("train", "test")),
        ("Annotations/train/b.xml,Annotations/valid/b.xml", ("train", "valid")),
        ("b.xml", ("all", None)),
        ("test.txt", (None, "test")),
    ],
)
def test_the_usual_splits(tmp_path, files, splits):
    names = [f"ImageSets/Main/{n}" if n.endswith(".txt") else n for n in files.split(",")]
    folder = VocFolder(make(tmp_path, dict.fromkeys([*names, "a.xml"], "a")))
    tested = default_test_split(folder)
    assert (default_train_split(folder, tested), tested) == splits


def test_boxes_as_they_are_written(tmp_path, capsys):
    objects = [
        thing("plain", more=f"<part><name>head</name>{box(1, 1, 2, 2)}</part>"),
        thing("\n red \t fox ", (" 1.5 ", "2,5", "1e1", "12.25"), "<difficult>1</difficult>"),
        thing("swapped", (10, 12, 2, 3), "<difficult>Unspecified</difficult>"),
        thing("point", (5, 5, 5, 5)),
        thing("past", (-7, 0, 99, 99)),
        thing("outside", (50, 1, 60, 9)),
        thing("first column", (1, 3, 1, 9)),
        thing("last row", (3, 30, 9, 45)),
        thing("nowhere", (0, 0, 0, 0)),
    ]
    size = "<size><width>0</width><height></height></size>"
    (example,) = read_split(
        VocFolder(make(tmp_path, {"a.xml": xml(size, *objects), "a.png": None})), "all"
    )
    assert (example.width, example.height) == (40, 30)
    assert example.names == (
        "plain",
        "red fox",
        "swapped",
        "point",
        "past",
        "first column",
        "last row",
    )
    assert example.boxes.tolist() == [
        [1, 2, 10, 12],
        [0.5, 1.5, 10, 12.25],
        [1, 2, 10, 12],
        [4, 4, 5, 5],
        [0, 0, 40, 30],
        [0, 2, 1, 9],
        [2, 29, 9, 30],
    ]
    assert example.difficult.tolist() == [False, True] + [False] * 5
    assert capsys.readouterr().err.splitlines() == [
        f"Warning: Skipped object {n} in {tmp_path}/a.xml: its box has no area on the image."
        for n in (6, 9)
    ]
    # A checkpoint of version 1 has this one for these boxes, and must resume.
    assert fingerprint([example]) == 2596818349


def test_a_damaged_image_is_left_out_and_moves_no_other_between_the_splits(tmp_path, capsys):
    make(tmp_path, ",".join(f"{n}.xml,{n}.jpg" for n in range(8)))
    whole = read_listed(VocFolder(tmp_path), "all")
    os.truncate(tmp_path / "3.jpg", (tmp_path / "3.jpg").stat().st_size - 12)
    assert pairs(tmp_path) == [(f"{n}.xml", f"{n}.jpg") for n in range(8) if n != 3]
    assert f"Left out a damaged picture: {tmp_path}/3.jpg" in capsys.readouterr().err
    listed = read_listed(VocFolder(tmp_path), "all")
    assert fingerprint(listed) == fingerprint(whole)
    for ours, theirs in zip(holding_out(listed, 0.5), holding_out(whole, 0.5), strict=True):
        assert [own.image for own in ours] == [o.image for o in theirs if o.image.stem != "3"]
    make(tmp_path, {"5.jpg": ""})
    with pytest.raises(DataError, match=r"(?s)2 of 8.*3\.jpg can't be decoded.*5\.jpg is empty"):
        pairs(tmp_path)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_boxes_lie_on_the_upright_image(tmp_path, orientation, suffix):
    stored, exif = np.zeros((32, 48), np.uint8), Image.Exif()
    stored[8:16, 8:32], exif[0x0112] = 255, orientation
    Image.fromarray(stored).save(path := tmp_path / f"a.{suffix}", exif=exif)
    height, width = stored.shape[:: -1 if orientation > 4 else 1]
    rows, columns = np.nonzero(read_picture(path, (1, height, width))[0] > 127)
    shown = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    ways = [(width, height, np.add(shown, (1, 1, 0, 0)))]
    # Pillow turns a TIFF by itself, and doesn't say how.
    if orientation > 4 and suffix != "tif":
        ways.append((48, 32, (9, 9, 32, 16)))
    for wide, high, corners in ways:
        size = f"<size><width>{wide}</width><height>{high}</height></size>"
        (example,) = read_split(
            VocFolder(make(tmp_path, {"a.xml": xml(size, thing("a", corners))})), "all"
        )
        assert (example.width, example.height, *example.boxes.tolist()) == (width, height, shown)


@pytest.mark.parametrize(
    ("encoding", "declared", "name"),
    [
        ("utf-8-sig", "UTF-8", "猫"),
        ("utf-16", "UTF-16", "猫"),
        ("utf-16-be", "UTF-16", "猫"),
        ("utf-32", None, "猫"),
        ("gbk", "GB2312", "猫"),
        ("shift_jis", "Shift_JIS", "猫"),
        ("cp1251", "windows-1251", "кот"),
        ("latin-1", "ISO-8859-1", "bébé"),
    ],
)
def test_encodings(tmp_path, encoding, declared, name):
    start = f'<?xml version="1.0" encoding="{declared}"?><!DOCTYPE annotation>' if declared else ""
    make(tmp_path, {"a.xml": (start + xml(thing(name))).encode(encoding)})
    assert read_annotation(tmp_path / "a.xml").objects[0].name == name


def test_markup_that_says_nothing(tmp_path):
    start = '\n<?xml version="1.0"?><Annotation xmlns="urn:tool" verified="yes"><!-- by a tool -->'
    own = thing("cat").replace("cat", "c<!-- -->a<![CDATA[t]]>")
    make(tmp_path, {"a.xml": f"{start}{own}</Annotation>"})
    assert read_annotation(tmp_path / "a.xml").objects == (("cat", (2, 3, 10, 12), False),)


LAUGHS = "".join(f'<!ENTITY e{n} "{f"&e{n + 1};" * 9}">' for n in range(12)) + '<!ENTITY e12 "ha">'
LIST = "ImageSets/Main/train.txt"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"b.xml": None}, r"image of .*b\.xml is missing"),
        ({"b.xml": xml("<filename>a.jpg</filename>")}, r"image of .*b\.xml is missing"),
        ({"b.xml": xml("<filename>../secret.jpg</filename>")}, r"image of .*b\.xml is missing"),
        ({"b.xml": xml("<path>ROOT/secret.jpg</path>")}, r"image of .*b\.xml is missing"),
        ({"x/b.xml": None, "y/b.xml": None, "y/b.jpg": None}, r"image of .*x/b\.xml is missing"),
        ({"a.png": None}, r"a\.xml could be of"),
        ({"a.jpg": ""}, r"a\.jpg is empty"),
        ({"a.jpg": "no picture"}, r"a\.jpg is damaged"),
        ({"a.jpg": b"P5 60000 60000 255 "}, r"a\.jpg has too many pixels"),
        ({"a.xml": ""}, r"a\.xml is broken XML"),
        ({"a.xml": xml(thing())[:-9]}, r"a\.xml is broken XML: .* line 3"),
        ({"a.xml": xml("<a>&secret;</a>")}, r"a\.xml is broken XML: .*secret"),
        ({"a.xml": xml(thing("bœuf")).encode("cp1252")}, r"a\.xml is broken XML: .*\n.*UTF-8"),
        ({"a.xml": f"<!DOCTYPE a [{LAUGHS}]>" + xml("&e0;")}, r"a\.xml .*entit"),
        ({"a.xml": '<!DOCTYPE a [<!ENTITY % b SYSTEM "ROOT/secret.xml">%b;]><a/>'}, "a DOCTYPE"),
        ({"a.xml": '<!DOCTYPE a [<!ENTITY b "c">]>' + xml("&b;")}, r"a\.xml has a DOCTYPE"),
        ({"a.xml": '<!DOCTYPE a SYSTEM "ROOT/secret.xml">' + xml()}, r"a\.xml has a DOCTYPE"),
        ({"a.xml": "<annotations/>"}, r"a\.xml is not a Pascal VOC annotation"),
        ({"a.xml": xml(thing(), thing(" "))}, r"Object 2 in .*a\.xml needs a <name>"),
        ({"a.xml": xml(thing("a", (1, 2, 3)))}, r"a\.xml has no number for <ymax>"),
        ({"a.xml": xml(thing("a", (1, "nan", 3, 4)))}, r"a\.xml has no number for <ymin>"),
        ({"a.xml": " " * 2001}, r"a\.xml is larger than the limit"),
        ({f"{n}.txt": "" for n in range(20)}, "more than the limit of 20 files"),
        ({LIST: "a\n\n../secret"}, r"Line 3 of .*train\.txt names '\.\./secret', .* is missing"),
        ({LIST: "ROOT/secret.xml"}, r"Line 1 of .*train\.txt .* is missing"),
        ({LIST: "b", "x/b.xml": None, "y/b.xml": None}, r"could be .*x/b\.xml or .*y/b\.xml"),
        ({LIST: "a".encode("utf-16")}, r"train\.txt is not UTF-8"),
        ({LIST: "\n"}, "has no images"),
        ({LIST: "a", f"other/{LIST}": "a"}, "several data sets"),
    ],
)
def test_a_fault_names_its_file(tmp_path, monkeypatch, files, cause):
    monkeypatch.setattr("shoehorn.nets._detection.data.annotation.MOST_BYTES", 2000)
    monkeypatch.setattr("shoehorn.nets._detection.data.folder.MOST_FILES", 20)
    make(tmp_path, "set/a.xml,set/a.jpg,secret.xml,secret.jpg")
    files = {
        name: text.replace("ROOT", str(tmp_path)) if isinstance(text, str) else text
        for name, text in files.items()
    }
    with pytest.raises(DataError, match=cause):
        pairs(make(tmp_path / "set", files), "train" if LIST in files else "all")


NAMES = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=8)
CORNERS = st.tuples(*[st.integers(-99, 999) | st.floats(-1e30, 1e30)] * 4)


@settings(max_examples=50)
@given(
    st.lists(st.tuples(NAMES, CORNERS, st.booleans()), max_size=4),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_what_is_written_is_read(tmp_path, objects, encoding):
    parts = (thing(n, c, f"<difficult>{int(hard)}</difficult>") for n, c, hard in objects)
    make(tmp_path, {"a.xml": xml(*parts).encode(encoding)})
    assert list(read_annotation(tmp_path / "a.xml").objects) == objects


@settings(max_examples=150)
@given(st.integers(0, 220), st.integers(0, 9), st.binary(max_size=4) | NAMES.map(str.encode))
def test_a_damaged_annotation_is_refused_or_gives_sound_boxes(tmp_path, place, lost, added):
    sound = ('<?xml version="1.0" encoding="utf-8"?>' + xml(thing())).encode()
    make(tmp_path, {"a.xml": sound[:place] + added + sound[place + lost :], "a.png": None})
    try:
        (example,) = read_split(VocFolder(tmp_path), "all")
    except DataError as error:
        message = str(error)
    else:
        assert all(0 <= a < c <= 40 and 0 <= b < d <= 30 for a, b, c, d in example.boxes)
        return
    assert "a.xml" in message


STEMS = ["000005", "a", "a 1", "my photo", "b.v2", "é"]


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    files = {f"Annotations/{stem}.xml": "" for stem in STEMS} | {LIST: "a"}
    return VocFolder(make(tmp_path_factory.mktemp("listed"), files))


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(STEMS), min_size=1),
    st.sampled_from(["{}", " {} -1", "{}\t 1", "./JPEGImages/{}.jpg", r"C:\x\{}.JPG  0"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_lists_in_any_form(listed, stems, form, ending, encoding):
    make(listed.root, {LIST: ending.join(map(form.format, stems)).encode(encoding)})
    assert [path.stem for path in listed.annotations("train")] == list(dict.fromkeys(stems))


@settings(max_examples=60)
@given(st.binary(max_size=30) | st.text("a./\\ \n1\0\x1f", max_size=12).map(str.encode))
def test_any_list_is_refused_or_stays_in_the_folder(listed, data):
    make(listed.root, {LIST: data})
    with suppress(DataError):
        assert set(listed.annotations("train")) <= set(listed.annotations("all"))


@pytest.mark.slow
@pytest.mark.skipif("SHOEHORN_BCCD" not in os.environ, reason="SHOEHORN_BCCD is not set")
def test_bccd(capsys):
    folder = VocFolder(Path(os.environ["SHOEHORN_BCCD"]))
    train, test = read_split(folder, "trainval"), read_split(folder, "test")
    assert (len(train), len(test)) == (292, 72)
    assert {(own.width, own.height) for own in train + test} == {(640, 480)}
    names = Counter(name for own in train + test for name in own.names)
    assert names == {"RBC": 4155, "WBC": 372, "Platelets": 361}
    assert capsys.readouterr().err == ""
