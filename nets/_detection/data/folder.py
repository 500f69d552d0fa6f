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
from shoehorn.convert._pictures import PICTURE_SUFFIX

from .annotation import read_bytes

MOST_FILES = 2_000_000
ALL = "all"

_ANNOTATION = re.compile(r"\.xml$", re.I)
# Masks have the names of their images.
_SKIPPED = re.compile(r"\..*|__macosx|@eadir|segmentation(class|object).*", re.I)
# These folders' names say what kind of file they hold, and not which subset it belongs to.
_GENERIC_FOLDERS = {
    "annotations",
    "annotation",
    "labels",
    "xml",
    "xmls",
    "jpegimages",
    "images",
    "img",
}
_SPLIT_FOLDERS = {"train", "training", "trainval", "val", "valid", "validation", "test", "testing"}

_Subset = tuple[str, ...]
"""A file's folders without the generic ones: `("train",)` for `train/images/1.jpg`."""
_Index = dict[tuple[str, _Subset | None], list[Path]]
"""Files by their stem and subset. Under the subset None are all the files with that stem."""


class VocFolder:
    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise DataError(f"{root} is not a folder.\nName one with Pascal VOC annotations.")
        self.root = root
        # Sorted by their parts, since Windows' paths sort without regard to case.
        found = sorted(_walk(root), key=lambda pair: pair[0].parts)
        # A link beside its own target gives each file twice.
        distinct = {(self._subset(path), real, path.name): path for path, real in found}
        files = list(distinct.values())
        self._annotations = [path for path in files if _ANNOTATION.search(path.name)]
        if not self._annotations:
            raise DataError(
                f"{root} has no .xml annotations.\nExport the labels as Pascal VOC, and name the "
                "folder that has them and the images."
            )
        self._images = [path for path in files if PICTURE_SUFFIX.search(path.name)]
        self._annotation_index = self._index(self._annotations)
        self._image_index = self._index(self._images)
        self._subsets = {self._subset(path) for path in self._annotations}
        self._lists = self._find_lists(files)
        self._subfolders: dict[str, list[Path]] = defaultdict(list)
        for path in self._annotations:
            names = [part for part in self._subset(path) if part in _SPLIT_FOLDERS]
            if names:
                self._subfolders[names[0]].append(path)

    @property
    def splits(self) -> list[str]:
        return sorted({*self._lists, *self._subfolders, ALL})

    def annotations(self, split: str) -> list[Path]:
        if split in self._lists:
            return self._read_list(self._lists[split])
        if split in self._subfolders:
            return self._subfolders[split]
        if split == ALL:
            return self._annotations
        # VOCdevkit also has lists for each class, such as cat_train, which are suggested last.
        usual = sorted(self.splits, key=lambda name: "_" in name)[:8]
        raise DataError(f"{self.root} has no split {split}.\nName one such as {', '.join(usual)}.")

    def unannotated(self) -> list[Path]:
        """Images that no annotation is named after."""
        return [p for p in self._images if (_stem(p.name), None) not in self._annotation_index]

    def image_of(self, annotation: Path, claimed: Sequence[str]) -> Path:
        """The annotation's image. `claimed` are the names that the annotation gives for it.

        People rename files without editing `<filename>`, so the annotation's own name comes first.
        """
        subset, own_stem = self._subset(annotation), _stem(annotation.name)
        others = (s for s in map(_stem, claimed) if (s, subset) not in self._annotation_index)
        for stem in own_stem, *others:
            named = _look_up(self._image_index, stem, subset)
            if found := [image for image in named if self._may_belong_to(image, subset)]:
                return self._best_match(found, annotation, claimed)
        also = f" or {claimed[0]!r}" if claimed and _stem(claimed[0]) != own_stem else ""
        raise DataError(
            f"The image of {annotation} is missing: {self.root} has none for it called "
            f"{annotation.stem}{also}.\nPut it back, or leave the annotation out."
        )

    def _best_match(self, images: list[Path], annotation: Path, claimed: Sequence[str]) -> Path:
        def rank(image: Path) -> tuple[bool, ...]:
            return (
                annotation.stem in (image.name, image.stem),
                _folded(image.name) in map(_folded, claimed),
                image.parent == annotation.parent,
            )

        best, *others = sorted(images, key=rank, reverse=True)
        if others and rank(others[0]) == rank(best):
            raise DataError(
                f"{annotation} could be of {best} or of {others[0]}.\nMove one of them away."
            )
        return best

    def _subset(self, path: Path) -> _Subset:
        """The folders that an image and its annotation have in common."""
        folders = map(_folded, path.parts[len(self.root.parts) : -1])
        return tuple(name for name in folders if name not in _GENERIC_FOLDERS)

    def _may_belong_to(self, image: Path, subset: _Subset) -> bool:
        """False for an image of another subset, such as `test/1.jpg` for `train/1.xml`."""
        folders = self._subset(image)
        for depth in range(len(folders), -1, -1):
            if folders[:depth] in self._subsets:
                return folders[:depth] == subset
        return True

    def _index(self, paths: Sequence[Path]) -> _Index:
        index: _Index = {}
        for path in paths:
            for subset in self._subset(path), None:
                index.setdefault((_stem(path.name), subset), []).append(path)
        return index

    def _find_lists(self, files: Sequence[Path]) -> dict[str, Path]:
        """The text files in `ImageSets` that list a split's images, by the split's name."""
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

    def _read_list(self, path: Path) -> list[Path]:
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
            matches = next(filter(None, map(self._annotations_named, names)), [])
            if len(matches) != 1:
                problem = f"could be {matches[0]} or {matches[1]}" if matches else "is missing"
                raise DataError(
                    f"Line {number:,} of {path} names {line[:200]!r}, whose annotation {problem}.\n"
                    "Mend the line, or take it out."
                )
            found[matches[0]] = None
        return list(found)

    def _annotations_named(self, text: str) -> list[Path]:
        """The annotations of that name, and of several those whose folders agree best."""
        *parents, name = re.split(r"[/\\]", text.strip('"'))
        ignored = {*_GENERIC_FOLDERS, "", "."}
        subset = tuple(part for part in map(_folded, parents) if part not in ignored)

        def rank(path: Path) -> tuple[int, bool]:
            folders = self._subset(path)
            shared = max(n for n in range(len(folders) + 1) if not n or folders[-n:] == subset[-n:])
            return shared, path.stem == name

        paths = _look_up(self._annotation_index, _stem(name), subset)
        best = max(map(rank, paths), default=None)
        return [path for path in paths if rank(path) == best]


def _walk(root: Path) -> Iterator[tuple[Path, Path]]:
    """Yields each file under `root`, with the real path of its folder.

    It follows links, since a large folder of images is often one, but not those to an ancestor.
    """
    waiting, count = [(root, [root.resolve()])], 0
    while waiting:
        folder, ancestors = waiting.pop()
        with os.scandir(folder) as scan:
            for entry in scan:
                count += 1
                if count > MOST_FILES:
                    raise DataError(
                        f"{root} has more than the limit of {MOST_FILES:,} files.\n"
                        "Name the data set's own folder."
                    )
                path = Path(entry.path)
                if _SKIPPED.fullmatch(entry.name):
                    continue
                if entry.is_file():
                    yield path, ancestors[-1]
                elif entry.is_dir():
                    real = path.resolve()
                    if not any(earlier.is_relative_to(real) for earlier in ancestors):
                        waiting.append((path, [*ancestors, real]))


def _look_up(index: _Index, stem: str, subset: _Subset) -> list[Path]:
    return index.get((stem, subset)) or index.get((stem, None), [])


def _stem(name: str) -> str:
    """The name without its suffixes: `a` for `a.xml`, `a.jpg` and `a.jpg.xml` alike."""
    return _folded(PICTURE_SUFFIX.sub("", _ANNOTATION.sub("", name)))


def _folded(name: str) -> str:
    """Normalises case and accents, so that names match where they would on macOS or Windows."""
    return unicodedata.normalize("NFC", name).casefold().strip()
