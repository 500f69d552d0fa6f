"""Parses one Pascal VOC annotation, as labelling tools write it.

No entity is expanded, and no reference to another file is followed.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lxml import etree
from lxml.etree import _Element as Element

from shoehorn.convert import DataError

MOST_BYTES = 16 << 20
LONGEST_NAME = 200

_ADVICE = "Mend it, or leave it out."


class AnnotatedObject(NamedTuple):
    name: str
    corners: tuple[float, ...]
    """`xmin`, `ymin`, `xmax` and `ymax`, as written."""
    difficult: bool


@dataclass(frozen=True)
class Annotation:
    image_names: tuple[str, ...]
    """The image's names in `<filename>` and `<path>`, without any folder."""
    size: tuple[float | None, float | None]
    """The width and height that it claims."""
    objects: tuple[AnnotatedObject, ...]


def read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MOST_BYTES:
        raise DataError(f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB.\n{_ADVICE}")
    return path.read_bytes()


def read_annotation(path: Path) -> Annotation:
    root = _parse(path)
    if root.tag != "annotation":
        raise DataError(
            f"{path} is not a Pascal VOC annotation: it starts with <{root.tag[:40]}>.\n"
            "Export the labels as Pascal VOC, or move the file out of the folder."
        )
    names = (re.split(r"[/\\]", _text(root, tag))[-1] for tag in ("filename", "path"))
    # Only direct children count, since a <part> inside an object has a name and a box too.
    objects = root.findall("object")
    return Annotation(
        tuple(filter(None, names)),
        (_number(root, "size/width"), _number(root, "size/height")),
        tuple(
            _read_object(element, f"Object {n} in {path}") for n, element in enumerate(objects, 1)
        ),
    )


def _parse(path: Path) -> Element:
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(read_bytes(path).lstrip(), parser)
    except etree.XMLSyntaxError as error:
        raise DataError(
            f"{path} is broken XML: {error.msg}.\nMend it and save it as UTF-8, or leave it out."
        ) from None
    document: Any = root.getroottree().docinfo
    if document.system_url or (
        document.internalDTD is not None and document.internalDTD.entities()
    ):
        raise DataError(
            f"{path} has a DOCTYPE with entities or outside references, which aren't read.\n"
            "Take the DOCTYPE out."
        )
    for element in root.iter(etree.Element):
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def _read_object(element: Element, where: str) -> AnnotatedObject:
    name = " ".join(_text(element, "name").split())
    if not 0 < len(name) <= LONGEST_NAME:
        raise DataError(f"{where} needs a <name> of 1 to {LONGEST_NAME} characters.\n{_ADVICE}")
    corners = []
    for tag in "xmin", "ymin", "xmax", "ymax":
        if (corner := _number(element, f"bndbox/{tag}")) is None:
            raise DataError(f"{where} has no number for <{tag}> in its <bndbox>.\n{_ADVICE}")
        corners.append(corner)
    difficult = _text(element, "difficult").lower() in ("1", "1.0", "true", "yes")
    return AnnotatedObject(name, tuple(corners), difficult)


def _text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _number(element: Element, path: str) -> float | None:
    try:
        number = float(_text(element, path).replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None
