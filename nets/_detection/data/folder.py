"""Finds the annotations, images and lists in a folder, and which go together.

A name in an annotation or a list is only ever looked up among the files that were found here. It is
never opened as a path, so none leads outside.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from shoehorn.convert import DataError

from .annotation import read_bytes

MOST_FILES = 2_000_000
ALL = "all"

_IMAGE = re.compile(r"\.(jpe?g|jpe|jfif|png|bmp|gif|p[bgpn]m|tiff?|webp|avif|hei[cf]|jxl)$", re.I)
_ANNOTATION = re.compile(r"\.xml$", re.I)
# Masks have the names of their images.
_SKIPPED = re.compile(r"\..*|__macosx|@eadir|segmentation(class|object).*", re.I)
# These say what kind of file they hold, and nothing of which.
_KINDS = {"annotations", "annotation", "labels", "xml", "xmls", "jpegimages", "images", "img"}
_SPLIT_FOLDERS = {"train", "training", "trainval", "val", "valid", "validation", "test", "testing"}

_Key = tuple[str, ...]
_Index = dict[tuple[str, _Key | None], list[Path]]
"""By stem and place, and with None by stem alone."""


class VocFolder:
    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise DataError(f"{root} is not a folder.\nName one with Pascal VOC annotations.")
        self.root = root
        # By their parts, since Windows' paths sort without regard to case.
        found = sorted(_walk(root), key=lambda pair: pair[0].parts)
        # A link beside its own target gives each file twice.
        distinct = {(self._place(path), real, path.name): path for path, real in found}
        files = list(distinct.values())
        self._annotations = [path for path in files if _ANNOTATION.search(path.name)]
        if not self._annotations:
            raise DataError(
                f"{root} has no .xml annotations.\nExport the labels as Pascal VOC, and name the "
                "folder that has them and the images."
            )
        self._images = [path for path in files if _IMAGE.search(path.name)]
        self._annotation_index, self._image_index = map(
            self._index, (self._annotations, self._images)
        )
        self._places = {self._place(path) for path in self._annotations}
        self._lists = self._find_lists(files)
        self._subfolders: dict[str, list[Path]] = defaultdict(list)
        for path in self._annotations:
            if name := next((part for part in self._place(path) if part in _SPLIT_FOLDERS), None):
                self._subfolders[name].append(path)

    @property
    def splits(self) -> list[str]:
        return sorted({*self._lists, *self._subfolders, ALL})

    def annotations(self, split: str) -> list[Path]:
        if split in self._lists:
            return self._listed(self._lists[split])
        if split in self._subfolders:
            return self._subfolders[split]
        if split == ALL:
            return self._annotations
        # VOCdevkit also has lists for each class.
        usual = sorted(self.splits, key=lambda name: "_" in name)[:8]
        raise DataError(f"{self.root} has no split {split}.\nName one such as {', '.join(usual)}.")

    def unannotated(self) -> list[Path]:
        """Images that no annotation is named after."""
        return [p for p in self._images if (_stem(p.name), None) not in self._annotation_index]

    def image_of(self, annotation: Path, claimed: Sequence[str]) -> Path:
        """Files are renamed without their <filename>, so the annotation's own name comes first."""
        place, own = self._place(annotation), _stem(annotation.name)
        others = (s for s in map(_stem, claimed) if (s, place) not in self._annotation_index)
        for stem in own, *others:
            named = _look_up(self._image_index, stem, place)
            if found := [image for image in named if self._may_serve(image, place)]:
                return self._likeliest(found, annotation, claimed)
        also = f" or {claimed[0]!r}" if claimed and _stem(claimed[0]) != own else ""
        raise DataError(
            f"The image of {annotation} is missing: {self.root} has none for it called "
            f"{annotation.stem}{also}.\nPut it back, or leave the annotation out."
        )

    def _likeliest(self, images: list[Path], annotation: Path, claimed: Sequence[str]) -> Path:
        def likeness(image: Path) -> tuple[bool, ...]:
            return (
                annotation.stem in (image.name, image.stem),
                _folded(image.name) in map(_folded, claimed),
                image.parent == annotation.parent,
            )

        best, *others = sorted(images, key=likeness, reverse=True)
        if others and likeness(others[0]) == likeness(best):
            raise DataError(
                f"{annotation} could be of {best} or of {others[0]}.\nMove one of them away."
            )
        return best

    def _place(self, path: Path) -> _Key:
        """Its folders, as far as an image and its annotation share them."""
        folders = map(_folded, path.parts[len(self.root.parts) : -1])
        return tuple(name for name in folders if name not in _KINDS)

    def _may_serve(self, image: Path, place: _Key) -> bool:
        """`test/1.jpg` doesn't stand in for a missing `train/1.jpg`."""
        own = self._place(image)
        homes = (own[:depth] for depth in range(len(own), -1, -1))
        return next((home for home in homes if home in self._places), place) == place

    def _index(self, paths: Sequence[Path]) -> _Index:
        index: _Index = {}
        for path in paths:
            for place in self._place(path), None:
                index.setdefault((_stem(path.name), place), []).append(path)
        return index

    def _find_lists(self, files: Sequence[Path]) -> dict[str, Path]:
        lists: dict[str, Path] = {}
        for path in files:
            *folders, name = map(_folded, path.absolute().parts[-3:])
            in_sets = folders == ["imagesets", "main"] or folders[-1] == "imagesets"
            if not (in_sets and name.endswith(".txt")):
                continue
            if (first := lists.setdefault(name.removesuffix(".txt"), path)) != path:
                raise DataError(
                    f"{self.root} holds several data sets, with {first} and {path}.\n"
                    "Name the folder of one."
                )
        # CVAT writes a list for a split without images too.
        return {name: path for name, path in lists.items() if path.stat().st_size}

    def _listed(self, path: Path) -> list[Path]:
        found: dict[Path, None] = {}
        try:
            text = read_bytes(path).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise DataError(f"{path} is not UTF-8 text.\nSave it as UTF-8.") from None
        for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
            if not (line := line.strip()):
                continue
            # A name may have spaces, and a second column may follow it.
            names = line, line.rsplit(maxsplit=1)[0], line.split(maxsplit=1)[0]
            matches = next(filter(None, map(self._named, names)), [])
            if len(matches) != 1:
                problem = f"could be {matches[0]} or {matches[1]}" if matches else "is missing"
                raise DataError(
                    f"Line {number:,} of {path} names {line[:200]!r}, whose annotation {problem}.\n"
                    "Mend the line, or take it out."
                )
            found[matches[0]] = None
        return list(found)

    def _named(self, text: str) -> list[Path]:
        """The annotations of that name, and of several those whose folders agree best."""
        *folders, name = re.split(r"[/\\]", text.strip('"'))
        place = tuple(part for part in map(_folded, folders) if part not in {*_KINDS, "", "."})

        def likeness(path: Path) -> tuple[int, bool]:
            own = self._place(path)
            shared = max(n for n in range(len(own) + 1) if not n or own[-n:] == place[-n:])
            return shared, path.stem == name

        paths = _look_up(self._annotation_index, _stem(name), place)
        best = max(map(likeness, paths), default=None)
        return [path for path in paths if likeness(path) == best]


def _walk(root: Path) -> Iterator[tuple[Path, Path]]:
    """Each file, with the folder that it really lies in.

    It follows links, since a large folder of images is often one, but never back up.
    """
    waiting, count = [(root, [root.resolve()])], 0
    while waiting:
        folder, trail = waiting.pop()
        with os.scandir(folder) as scan:
            for entry in scan:
                if (count := count + 1) > MOST_FILES:
                    raise DataError(
                        f"{root} has more than the limit of {MOST_FILES:,} files.\n"
                        "Name the data set's own folder."
                    )
                path = Path(entry.path)
                if _SKIPPED.fullmatch(entry.name):
                    continue
                if entry.is_file():
                    yield path, trail[-1]
                elif entry.is_dir():
                    real = path.resolve()
                    if not any(earlier.is_relative_to(real) for earlier in trail):
                        waiting.append((path, [*trail, real]))


def _look_up(index: _Index, stem: str, place: _Key) -> list[Path]:
    return index.get((stem, place)) or index.get((stem, None), [])


def _stem(name: str) -> str:
    """That of `a.xml`, `a.jpg` and `a.jpg.xml` alike."""
    return _folded(_IMAGE.sub("", _ANNOTATION.sub("", name)))


def _folded(name: str) -> str:
    """Names that are the same on macOS or Windows."""
    return unicodedata.normalize("NFC", name).casefold().strip()
