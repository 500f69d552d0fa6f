"""MNIST and the data sets in its layout: Fashion-MNIST, KMNIST and EMNIST."""

import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._errors import DataError
from .._files import CHUNK_BYTES, files_by_depth, visible_entries
from .._output import Conversion, Records, Shard, single_shard, write_shards
from . import class_names
from .idx import IdxFile

_NAME = re.compile(
    r"(?P<set>.*?)[-_.]?(?P<split>train|t10k|test)[-_.](?P<kind>images|labels)"
    r"[-_.]idx[13][-_.]ubyte(?P<suffix>(\.\w+)*)"
)
_OTHER_SUFFIXES = (".part", ".crdownload", ".download", ".md5", ".sha256", ".zip")
# These data sets share their files' names, so they are told by the start of the SHA-256 of
# mnist_train_label.bin.
_KNOWN_LABELS: dict[str, Sequence[str]] = {
    "6bc4d6a08d4ab921": class_names.DIGITS,
    "2615af2a4c13db42": class_names.FASHION_MNIST,
}
_KNOWN_NAMES = {"fashion": class_names.FASHION_MNIST, "kmnist": class_names.KMNIST}


class _DataSet(NamedTuple):
    folder: Path
    prefix: str
    files: dict[tuple[str, str], Path]
    """By split and kind."""

    @property
    def emnist(self) -> str | None:
        match = re.fullmatch(rf"emnist[-_.]({'|'.join(class_names.EMNIST)})", self.prefix)
        return match[1] if match else None

    @property
    def labels(self) -> range:
        first = int(self.emnist == "letters")
        return range(first, first + len(class_names.EMNIST[self.emnist or "digits"]))

    def file(self, split: str, kind: str) -> Path:
        if (split, kind) not in self.files:
            stem = "t10k" if split == "test" and not self.emnist else split
            name = f"{self.prefix}-{stem}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
            raise DataError(
                f"{self.folder / name.lstrip('-')} is missing, gzipped or not.\n"
                "Name the folder that holds the data set's four IDX files."
            )
        return self.files[split, kind]


def convert_mnist(source: Path, out: Path, *, force: bool = False) -> list[Shard]:
    found = _find(source)
    with ExitStack() as files:
        splits = []
        for split in ("train", "test"):
            images = IdxFile(found.file(split, "images"), 3, files)
            labels = IdxFile(found.file(split, "labels"), 1, files)
            if images.records != labels.records:
                raise DataError(
                    f"{images.path} has {images.records:,} images, but {labels.path} has "
                    f"{labels.records:,} labels.\nThey aren't a pair: fetch both again."
                )
            height, width = reversed(images.shape) if found.emnist else images.shape
            shard = single_shard(f"mnist_{split}", images.records, (1, height, width))
            splits.append((shard, _read(images, labels, found)))
        train, test = shards = [shard for shard, _ in splits]
        if train.header.shape != test.header.shape:
            raise DataError(
                f"{found.file('train', 'images')} and {found.file('test', 'images')} have images "
                "of different sizes.\nThey aren't one data set: fetch both again."
            )
        # These data sets share their files' names, so only the content tells them apart.
        pattern = r"mnist_(train|test)_(image|label)\.bin"
        conversion = Conversion(
            out=out, prefix="mnist", pattern=pattern, force=force, shards=shards
        )
        with conversion.staged() as folder:
            for shard, chunks in splits:
                write_shards(folder, [shard], chunks)
            conversion.classes = _class_names(found, folder / train.labels_name)
    return shards


def _find(source: Path) -> _DataSet:
    if source.is_file():
        match = _NAME.fullmatch(source.name.lower())
        for found in _data_sets(visible_entries(source.parent)):
            if match and found.prefix == match["set"]:
                return found
        raise DataError(
            f"{source} isn't named as an IDX file is, such as train-images-idx3-ubyte.gz.\n"
            "Name the folder that holds the four files, and unpack it first if it is an archive."
        )
    searched: list[Path] = []
    sets: list[_DataSet] = []
    # One site wraps each file in a folder of its own name, and torchvision keeps them in MNIST/raw.
    for files in files_by_depth(source, 2):
        searched += files
        sets = _data_sets(searched)
        if any(len(found.files) == 4 for found in sets):
            break
    sets = [found for found in sets if found.folder == source and not found.prefix] or sets
    if len(sets) > 1:
        examples = "\n".join(f"  {min(found.files.values())}" for found in sets)
        raise DataError(f"{source} holds several data sets. Name a file of one:\n{examples}")
    return sets[0] if sets else _DataSet(source, "", {})


def _data_sets(paths: Sequence[Path]) -> list[_DataSet]:
    """Groups IDX files by data set. Of two copies of a file, the unzipped one is used."""
    sets: dict[tuple[Path, str], _DataSet] = {}
    for path in sorted(paths, key=lambda path: not path.name.endswith(("ubyte", "ubyte.gz"))):
        match = _NAME.fullmatch(path.name.lower())
        if not match or match["suffix"].endswith(_OTHER_SUFFIXES) or not path.is_file():
            continue
        wrapped = _NAME.fullmatch(path.parent.name.lower())
        key = path.parent.parent if wrapped else path.parent, match["set"]
        split = "train" if match["split"] == "train" else "test"
        sets.setdefault(key, _DataSet(*key, {})).files.setdefault((split, match["kind"]), path)
    return list(sets.values())


def _read(images: IdxFile, labels: IdxFile, found: _DataSet) -> Iterator[Records]:
    step, allowed = max(1, CHUNK_BYTES // math.prod(images.shape)), found.labels
    for start in range(0, images.records, step):
        count = min(step, images.records - start)
        pixels, values = images.take(count), labels.take(count)
        if wrong := set(values).difference(allowed):
            raise DataError(
                f"{labels.path} has the label {max(wrong)}, and this data set's are {allowed[0]} "
                f"to {allowed[-1]}.\nIt is damaged: fetch it again. If it is EMNIST's, give the "
                "files their published names."
            )
        if found.emnist:
            pixels = np.frombuffer(pixels, np.uint8).reshape(count, *images.shape).mT.tobytes()
        yield pixels, [value - allowed.start for value in values]
    images.expect_end()
    labels.expect_end()


def _class_names(found: _DataSet, train_labels: Path) -> Sequence[str] | None:
    if found.emnist:
        return class_names.EMNIST[found.emnist]
    with train_labels.open("rb") as file:
        if names := _KNOWN_LABELS.get(hashlib.file_digest(file, "sha256").hexdigest()[:16]):
            return names
    folder = found.folder.absolute()
    title = found.prefix or (folder.parent if folder.name == "raw" else folder).name.lower()
    match = re.fullmatch(r"(fashion)([-_ ]?mnist)?|(kmnist)", title)
    return _KNOWN_NAMES[match[1] or match[3]] if match else None
