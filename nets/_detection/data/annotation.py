"""One Pascal VOC annotation, as labelling tools write it. Nothing in it is followed or expanded."""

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

_MEND = "Mend it, or leave it out."


class Marked(NamedTuple):
    name: str
    corners: tuple[float, ...]
    """`xmin`, `ymin`, `xmax` and `ymax`, as written."""
    difficult: bool


@dataclass(frozen=True)
class Annotation:
    image_names: tuple[str, ...]
    """What it says that its image is called, without any folder."""
    size: tuple[float | None, float | None]
    """The width and height that it claims."""
    objects: tuple[Marked, ...]


def read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MOST_BYTES:
        raise DataError(f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB.\n{_MEND}")
    return path.read_bytes()


def read_annotation(path: Path) -> Annotation:
    root = _parse(path)
    if root.tag != "annotation":
        raise DataError(
            f"{path} is not a Pascal VOC annotation: it starts with <{root.tag[:40]}>.\n"
            "Export the labels as Pascal VOC, or move the file out of the folder."
        )
    names = (re.split(r"[/\\]", _text(root, tag))[-1] for tag in ("filename", "path"))
    # Only the root's own objects, and only their own boxes: a <part> has both too.
    objects = root.findall("object")
    return Annotation(
        tuple(filter(None, names)),
        (_number(root, "size/width"), _number(root, "size/height")),
        tuple(_marked(own, f"Object {n} in {path}") for n, own in enumerate(objects, 1)),
    )


def _parse(path: Path) -> Element:
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(read_bytes(path).lstrip(), parser)
    except etree.XMLSyntaxError as error:
        raise DataError(
            f"{path} is broken XML: {error.msg}.\nMend it and save it as UTF-8, or leave it out."
        ) from None
    about: Any = root.getroottree().docinfo
    if about.system_url or (about.internalDTD is not None and about.internalDTD.entities()):
        raise DataError(
            f"{path} has a DOCTYPE with entities or outside references, which aren't read.\n"
            "Take the DOCTYPE out."
        )
    for element in root.iter(etree.Element):
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def _marked(element: Element, where: str) -> Marked:
    name = " ".join(_text(element, "name").split())
    if not 0 < len(name) <= LONGEST_NAME:
        raise DataError(f"{where} needs a <name> of 1 to {LONGEST_NAME} characters.\n{_MEND}")
    corners = []
    for tag in "xmin", "ymin", "xmax", "ymax":
        if (corner := _number(element, f"bndbox/{tag}")) is None:
            raise DataError(f"{where} has no number for <{tag}> in its <bndbox>.\n{_MEND}")
        corners.append(corner)
    difficult = _text(element, "difficult").lower() in ("1", "1.0", "true", "yes")
    return Marked(name, tuple(corners), difficult)


def _text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _number(element: Element, path: str) -> float | None:
    try:
        number = float(_text(element, path).replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None
