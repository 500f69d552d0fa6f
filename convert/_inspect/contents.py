"""What a converter's output holds: its splits, their shapes and how many of each class."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .._errors import DataError
from .._files import refuse_half_replaced, visible_entries
from .._format import (
    CLASSES_FILE,
    MOST_CLASSES,
    SHARD_NAME,
    paired_files,
    read_classes,
    read_images,
    read_labels,
    shape_text,
)

_CONVERT_AGAIN = "Convert the data again."


@dataclass(frozen=True, eq=False)
class Split:
    name: str
    paths: Sequence[Path]
    """Of the images files. A labels file on its own has none."""
    ends: NDArray[np.int64]
    """How many images there are up to the end of each file."""
    shape: tuple[int, ...]
    labels: NDArray[np.int32] | None

    @property
    def records(self) -> int:
        return int(self.ends[-1])

    def image(self, index: int) -> NDArray[np.uint8]:
        shard = int(np.searchsorted(self.ends, index, "right"))
        return np.array(read_images(self.paths[shard])[index - self.ends[shard]])


@dataclass(frozen=True, eq=False)
class Contents:
    splits: Sequence[Split]
    classes: Sequence[str]

    def __str__(self) -> str:
        return "\n".join([*map(_summary, self.splits), *self._table()])

    def title(self, label: int) -> str:
        name = self.classes[label] if label < len(self.classes) else ""
        shown = name if name.isprintable() else repr(name)
        return f"{label} {shown}".strip() if name != str(label) else name

    def labels_in_use(self) -> list[int]:
        """The classes that have a name or an image."""
        found = set(range(len(self.classes)))
        for split in self.splits:
            if split.labels is not None:
                found.update(np.unique(split.labels).tolist())
        return sorted(found)

    def _table(self) -> Iterator[str]:
        counts = {
            split.name: np.bincount(split.labels, minlength=MOST_CLASSES)
            for split in self.splits
            if split.labels is not None
        }
        if not counts:
            return
        # Names come last, where characters of any width leave the columns straight.
        widths = [max(len(name), 9) for name in counts]
        yield ""
        yield "  ".join([*map(str.rjust, counts, widths), "class"])
        for label in self.labels_in_use():
            cells = [f"{column[label]:,}" for column in counts.values()]
            yield "  ".join([*map(str.rjust, cells, widths), self.title(label)])


def read_contents(path: Path) -> Contents:
    folder = path if path.is_dir() else path.parent
    refuse_half_replaced(folder)
    groups = _pairs_by_split(folder) if path.is_dir() else {path.stem: [_pair(path)]}
    # With several data sets in a folder, the names are those of only one.
    classes = read_classes(folder) if len(_data_sets(folder)) <= 1 else []
    splits = [_read_split(name, pairs, len(classes)) for name, pairs in groups.items()]
    return Contents(splits, classes)


_Pair = tuple[Path | None, Path | None]
"""An images file and its labels file."""


def _shard_names(folder: Path) -> list[re.Match[str]]:
    matches = [SHARD_NAME.fullmatch(path.name) for path in visible_entries(folder)]
    return [match for match in matches if match]


def _data_sets(folder: Path) -> set[str]:
    """The prefixes of the folder's data sets. All of `convert_jpeg`'s files count as one."""
    found = [match for match in _shard_names(folder) if match["word"] != "label"]
    return {"" if m["word"] == "data" else m["split"].rpartition("_")[0] for m in found}


def _pairs_by_split(folder: Path) -> dict[str, list[_Pair]]:
    shards: dict[str, dict[int, _Pair]] = defaultdict(dict)
    for match in _shard_names(folder):
        images, labels = pair = _pair(folder / match.string)
        if not images or not labels:
            raise DataError(
                f"{folder / match.string} has no {'labels' if images else 'images'} file beside "
                f"it.\n{_CONVERT_AGAIN}"
            )
        shards[match["split"]][int(match["shard"] or 0)] = pair
    if not shards:
        raise DataError(
            f"{folder} has no images or labels files.\nName a folder that a converter wrote."
        )
    for name, pairs in shards.items():
        if gaps := set(range(len(pairs))) - pairs.keys():
            raise DataError(f"{folder} lacks shard {min(gaps)} of {name}.\n{_CONVERT_AGAIN}")
    order = sorted(shards, key=lambda name: (name.rpartition("_")[0], not name.endswith("train")))
    return {name: [pair for _, pair in sorted(shards[name].items())] for name in order}


def _pair(path: Path) -> _Pair:
    if not (match := SHARD_NAME.fullmatch(path.name)):
        try:
            read_labels(path)
        except DataError:
            return path, None
        return None, path
    partner = next(iter(paired_files(path)), None)
    return (partner, path) if match["word"] == "label" else (path, partner)


def _read_split(name: str, pairs: Sequence[_Pair], classes: int) -> Split:
    paths = [images for images, _ in pairs if images]
    shapes = [read_images(path).shape for path in paths]
    labels = [_labels(path, classes) for _, path in pairs if path]
    for path, shape in zip(paths, shapes, strict=True):
        if shape[1:] != shapes[0][1:]:
            raise DataError(
                f"{path} has {shape_text(shape[1:])} images, and {paths[0].name} has "
                f"{shape_text(shapes[0][1:])}.\n{_CONVERT_AGAIN}"
            )
    for (images_path, labels_path), shape, values in zip(pairs, shapes, labels, strict=False):
        if len(values) != shape[0]:
            raise DataError(
                f"{labels_path} has {len(values):,} labels, and {images_path} has {shape[0]:,} "
                f"images.\n{_CONVERT_AGAIN}"
            )
    ends = np.cumsum([shape[0] for shape in shapes] or [len(labels[0])])
    joined = np.concatenate(labels) if labels else None
    return Split(name, paths, ends, shapes[0][1:] if shapes else (), joined)


def _labels(path: Path, classes: int) -> NDArray[np.int32]:
    labels, limit = read_labels(path), classes or MOST_CLASSES
    if len(wrong := labels[(labels < 0) | (labels >= limit)]):
        advice = f"Check {CLASSES_FILE}, or convert the data again." if classes else _CONVERT_AGAIN
        raise DataError(f"{path} has the label {wrong[0]:,}, outside 0 to {limit - 1:,}.\n{advice}")
    return labels


def _summary(split: Split) -> str:
    if not split.paths:
        return f"{split.name}: {split.records:,} labels, without images"
    shards = f" in {len(split.paths):,} shards" if len(split.paths) > 1 else ""
    labels = ", without labels" if split.labels is None else ""
    return f"{split.name}: {split.records:,} images of {shape_text(split.shape)}{shards}{labels}"
