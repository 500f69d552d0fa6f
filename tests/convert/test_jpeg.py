import csv
import io
import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from data_files import (
    STAND_INS,
    assert_refused,
    cifar10_files,
    contents,
    encoded,
    noise,
    run,
    write,
    write_all,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from shoehorn.convert import DataError, read_images, read_labels, read_picture
from shoehorn.convert._datasets.lists import read_list

NAMES = ["a.jpg", "my cat 2.JPEG", "猫/кот.jpg", "été/b, c.png", "d/e/f.jpg", "g.jpg", "h.jpg"]
CLEAN = "".join(f"{name} {label}\n" for label, name in enumerate(NAMES))


@pytest.fixture
def source(tmp_path):
    pictures = {name: encoded(noise(9 + n, 8, 3, seed=n), "JPEG") for n, name in enumerate(NAMES)}
    litter = dict.fromkeys([".DS_Store", "._a.jpg", "d/Thumbs.db"], b"\0\5")
    return write_all(tmp_path / "my photos", pictures | litter)


@pytest.fixture
def convert(source, tmp_path):
    def convert(text=CLEAN, *options, out="out", prefix="train", size=(4, 5), shards=1):
        listing = write(tmp_path / "list.txt", text.encode() if isinstance(text, str) else text)
        return run("convert_jpeg", source, listing, tmp_path / out, prefix, *size, shards, *options)

    return convert


def test_shards_hold_each_picture_once_with_its_label(convert, source, tmp_path):
    assert convert(shards=3).exit_code == 0
    images = [read_images(tmp_path / f"out/train_data_{index}.bin") for index in range(3)]
    labels = np.concatenate([read_labels(tmp_path / f"out/train_label_{i}.bin") for i in range(3)])
    assert [len(shard) for shard in images] == [2, 2, 3]
    assert sorted(labels) == list(range(7)) != labels.tolist()
    expected = [read_picture(source / NAMES[label], (3, 4, 5)) for label in labels]
    np.testing.assert_array_equal(np.concatenate(images), expected)


def test_the_seed_alone_sets_the_order(convert, tmp_path):
    for out, seed in (("a", 1), ("b", 1), ("c", 2)):
        convert(CLEAN, "--seed", seed, out=out)
    assert contents(tmp_path / "a") == contents(tmp_path / "b") != contents(tmp_path / "c")


def test_the_bytes_do_not_depend_on_the_number_of_cores(convert, source, tmp_path, monkeypatch):
    convert(CLEAN * 20, out="one", shards=3)
    monkeypatch.setattr("shoehorn.convert._output.pictures._WORTH_WORKERS_FILES", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    # Workers import their own, so none of the decoding can happen in this process.
    monkeypatch.setattr("shoehorn.convert._output.pictures.read_picture", None)
    assert convert(CLEAN * 20, out="two", shards=3).exit_code == 0
    assert contents(tmp_path / "two") == contents(tmp_path / "one")
    write(source / "g.jpg", b"")
    write(source / "h.jpg", b"P5")
    assert_refused(convert(CLEAN * 20, out="two"), "g.jpg is empty", "h.jpg", "2 of 7")
    assert contents(tmp_path / "two") == contents(tmp_path / "one")


@settings(max_examples=60)
@given(
    start=st.sampled_from(["", "\ufeff"]),
    header=st.sampled_from(["", "path label\n", "file name\tclass id\n", '"image","y"\n', "id\n"]),
    line=st.sampled_from(["{} {}", "{}\t{}", " {}  {} ", "./{} 0{}\t", '"{}",{}', "{};{}.0;"]),
    end=st.sampled_from(["\n", "\r\n", "\r", "\n \n\n"]),
    last_end=st.booleans(),
    spell=st.sampled_from(
        [str, lambda name: name.replace("/", "\\"), lambda name: unicodedata.normalize("NFD", name)]
    ),
)
def test_a_list_as_people_save_it(source, tmp_path, start, header, line, end, last_end, spell):
    lines = [line.format(spell(name), label) for label, name in enumerate(NAMES)]
    text = start + (header + "\n".join(lines) + "\n" * last_end).replace("\n", end)
    found = read_list(write(tmp_path / "list", text.encode()), source)
    assert [(Path(path), label) for path, label in found] == [
        (source / name, label) for label, name in enumerate(NAMES)
    ]


EXTRA_COLUMNS = {
    "": str,
    "Unnamed: 0": str,
    "id": lambda row: row + 100,
    "width": lambda row: 8,
    "label_name": lambda row: "cat",
    "mask": lambda row: "h.jpg",
    "note": lambda row: 'a "b", c;\nd.jpg 1' * (row % 2),
}


@settings(max_examples=80)
@given(
    path=st.sampled_from(["filename", "Image Path"]),
    label=st.sampled_from(["label", "Class ID", "target"]),
    extras=st.lists(st.sampled_from(list(EXTRA_COLUMNS)), unique=True, max_size=3),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from(["", "\ufeff", "My labels\r\n\r\n"]),
    rng=st.randoms(),
)
def test_a_table_is_read_by_its_columns(
    source, tmp_path, path, label, extras, delimiter, quoting, title, rng
):
    columns = {path: NAMES.__getitem__, label: str} | {name: EXTRA_COLUMNS[name] for name in extras}
    order, text = rng.sample(list(columns), len(columns)), io.StringIO()
    rows = [[columns[name](row) for name in order] for row in range(len(NAMES))]
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([order, *rows])
    found = read_list(write(tmp_path / "list", (title + text.getvalue()).encode()), source)
    assert found == [(str(source / name), label) for label, name in enumerate(NAMES)]


@pytest.mark.parametrize(
    "text",
    [
        "label path\n3 my cat 2.JPEG\n",
        "path label fold\nmy cat 2.JPEG 3 1\n",
        "Klasse;Datei\n3;my cat 2.JPEG\n",
        ",photo,diagnosis\n0,my cat 2.JPEG,3\n",
        "file,class,class_id\nmy cat 2.JPEG,cat,3\n",
        "file,category_id,label\nmy cat 2.JPEG,17,3\n",
        "file,label,2024\nmy cat 2.JPEG,3,1\n",
    ],
)
def test_other_headers(source, tmp_path, text):
    found = read_list(write(tmp_path / "list", text.encode()), source)
    assert found == [(str(source / "my cat 2.JPEG"), 3)]


@given(
    st.sampled_from([b"a.jpg 0\n", b"label,x,file\n", b"label\n"]),
    st.binary(max_size=30) | st.text('a.jpg 0-\t\n",/\0', max_size=30).map(str.encode),
)
def test_any_list_is_read_or_refused_by_name(source, tmp_path, start, content):
    try:
        outcome = read_list(write(tmp_path / "list", start + content), source)
    except DataError as error:
        outcome = f"{tmp_path / 'list'}" in str(error)
    assert outcome


def test_listed_junk_is_passed_over(convert, tmp_path):
    convert(out="clean")
    assert "3 in all" in convert(f".DS_Store 0\n{CLEAN}._a.jpg 0\nd/Thumbs.db 4\n").stderr
    assert contents(tmp_path / "out") == contents(tmp_path / "clean")


BAD_LISTS = [
    ("", "no pictures"),
    ("path label\n\n", "no pictures"),
    (f"a.jpg cat\n{CLEAN}", "line 1"),
    (f"gone.jpg\n{CLEAN}", "line 1"),
    (f"{CLEAN}path label\n", "line 8"),
    ("a.jpg -1\n", "whole number"),
    ("a.jpg 1.5\n", "whole number"),
    ("a.jpg 100000\n", "0 to 99,999"),
    (f"a.jpg {'9' * 5000}\n", "0 to 99,999"),
    (f"{CLEAN}\ngone.jpg 1\n", "'gone.jpg' is missing"),
    ("../list.txt 0\n", "outside"),
    ("x" * 9000, "8,192"),
    (CLEAN.encode("utf-16"), "UTF-8"),
    ("file,width,height\na.jpg,8,9\n", "has the labels: 'width', 'height'"),
    ("file,species,fold\na.jpg,cat,1\n", "has the labels: 'species', 'fold'"),
    ("id,file\n0,a.jpg\n", "has the labels"),
    (",file\n0,a.jpg\n", "has the labels"),
    ("file,class,target\na.jpg,0,1\n", "has the labels: 'class', 'target'"),
    ("left,right,label\na.jpg,g.jpg,0\n", "has the pictures: 'left', 'right'"),
    ("file,label,fold\na.jpg,cat,1\n", "line 2: 'a.jpg' has the label 'cat'"),
    ("file,fold,label\na.jpg,1,\n", "line 2: 'a.jpg' has no label"),
    ("label,file\n0,gone\n1,a.jpg\n", "line 2: 'gone' is missing"),
    ("file,note,label\na.jpg,x,0\ng.jpg,one, 2,0\n", "line 3, has 4 fields"),
    ('file,label,note\na.jpg,0,"x\ng.jpg,1,y\n', "line 2, has a stray quote"),
    (STAND_INS["HTML"], "HTML"),
    (STAND_INS["Git LFS"], "Git LFS"),
]


@pytest.mark.parametrize(("text", "cause"), BAD_LISTS, ids=[cause for _, cause in BAD_LISTS])
def test_a_bad_list_is_named(convert, tmp_path, text, cause):
    assert_refused(convert(text, "-d"), "list.txt", cause)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"size": (4097, 4)}, "4,096"),
        ({"size": (4, 0)}, "4,096"),
        ({"shards": 8}, "can't fill"),
        ({"prefix": "../x"}, "slash"),
        ({"prefix": ""}, "slash"),
    ],
)
def test_bad_arguments(convert, tmp_path, options, cause):
    assert_refused(convert(**options), cause)
    assert not (tmp_path / "out").exists()


def test_a_rerun_removes_its_own_stale_shards_and_no_others(convert, tmp_path):
    for prefix in ("a.b", "a_b", "x_a.b", "a.b_data"):
        convert(prefix=prefix, shards=3)
    write(tmp_path / "out/classes.txt", b"typed by hand\n")
    before = contents(tmp_path / "out")
    convert(prefix="a.b")
    gone = {f"a.b_{kind}_{index}.bin" for kind in ("data", "label") for index in (1, 2)}
    assert contents(tmp_path / "out").keys() == before.keys() - gone


def test_another_conversion_keeps_its_labels_and_does_not_lend_its_names(convert, tmp_path):
    run("convert_cifar10", write_all(tmp_path / "cifar", cifar10_files()), tmp_path / "out")
    before = contents(tmp_path / "out")
    assert_refused(convert(prefix="cifar10_train"), "another prefix")
    assert "classes.old.txt" in convert().stderr
    after = contents(tmp_path / "out")
    assert "classes.txt" not in after
    assert after["classes.old.txt"] == before.pop("classes.txt")
    assert before.items() < after.items()


def test_d_deletes_the_listed_pictures_once_the_output_is_on_disk(
    convert, source, tmp_path, monkeypatch
):
    unlisted = write(source / "d/unlisted.jpg", (source / "a.jpg").read_bytes())
    events, fsync, unlink = [], os.fsync, Path.unlink

    def watched_fsync(descriptor):
        events.append((os.fstat(descriptor).st_ino, len(list(tmp_path.glob("out/*.bin")))))
        fsync(descriptor)

    def watched_unlink(path, **options):
        events.append("delete" if source in path.parents else None)
        unlink(path, **options)

    monkeypatch.setattr(os, "fsync", watched_fsync)
    monkeypatch.setattr(Path, "unlink", watched_unlink)
    assert convert(f"{CLEAN}a.jpg 0\n._a.jpg 0\n", "-d", shards=2).exit_code == 0
    synced, out = set(events[: events.index("delete")]), tmp_path / "out"
    assert {(path.stat().st_ino, 0) for path in out.iterdir()} < synced
    assert {(out.stat().st_ino, 4), (tmp_path.stat().st_ino, 4)} < synced
    left = {path.name for path in source.rglob("*") if path.is_file()}
    assert left == {unlisted.name, ".DS_Store", "._a.jpg", "Thumbs.db"}


def test_a_damaged_picture_is_left_out_and_d_keeps_it(convert, source, tmp_path):
    convert(CLEAN.replace("g.jpg 5\n", ""), out="clean", shards=3)
    os.truncate(source / "g.jpg", 640)
    result = convert(CLEAN + "g.jpg 1\n", "-d", shards=3)
    assert (result.exit_code, result.stderr.count("g.jpg")) == (0, 1)
    assert contents(tmp_path / "out") == contents(tmp_path / "clean")
    assert [name for name in NAMES if (source / name).exists()] == ["g.jpg"]


@pytest.mark.parametrize(("count", "kept"), [(200, 198), (199, None), (2, None)])
def test_two_damaged_pictures_are_left_out_of_200_or_more(convert, source, tmp_path, count, kept):
    write_all(source, {f"{n}.pgm": b"P5 1 1 255 x"[: 12 - (n < 2)] for n in range(count)})
    result = convert("".join(f"{n}.pgm {n}\n" for n in range(count)))
    assert str(source / "0.pgm") in result.stderr
    assert str(source / "1.pgm") in result.stderr
    if kept:
        assert sorted(read_labels(tmp_path / "out/train_label_0.bin")) == list(range(2, count))
    else:
        assert_refused(result, f"2 of {count}")
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("failure", ["picture", "disk"])
def test_d_deletes_nothing_after_a_failure(convert, source, tmp_path, monkeypatch, failure):
    def fsync(descriptor):
        raise OSError(5, "Input/output error")

    if failure == "disk":
        monkeypatch.setattr(os, "fsync", fsync)
    else:
        os.truncate(source / "g.jpg", 640)
        os.truncate(source / "h.jpg", 640)
    assert_refused(convert(CLEAN, "-d"), "Input/output" if failure == "disk" else "h.jpg")
    assert all((source / name).exists() for name in NAMES)
    assert not (tmp_path / "out").exists()


def test_output_that_cannot_fit_is_refused_before_decoding(convert, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=419)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr("shoehorn.convert._output.pictures.read_picture", None)
    assert_refused(convert(), "needs 420 bytes")
