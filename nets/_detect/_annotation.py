"""One Pascal VOC annotation, as labelling tools write it. Nothing in it is followed or expanded."""

import codecs
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from shoehorn.convert import DataError

MOST_BYTES = 16 << 20
LONGEST_NAME = 200

# UTF-32's mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
    b"<\0": "utf-16-le",
    b"\0<": "utf-16-be",
}
_DECLARED = re.compile(rb"\s*<\?xml[^>]*encoding\s*=\s*[\"']([\w.-]{1,40})")
# A declaration that reads as ASCII is in neither wide form, and the others aren't character sets.
_UNTRUE = re.compile(r"utf-(16|32).*|idna|punycode|.*escape")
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


def read_text(path: Path) -> str:
    """By its byte order mark or its declaration, or else as UTF-8 or Windows' Latin."""
    with path.open("rb") as file:
        data = file.read(min(path.stat().st_size, MOST_BYTES) + 1)
    if len(data) > MOST_BYTES:
        raise DataError(f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB.\n{_MEND}")
    marked = [encoding for mark, encoding in _MARKS.items() if data.startswith(mark)]
    declared = [match[1].decode()] if (match := _DECLARED.match(data[:200])) else []
    for encoding in *marked, *declared, "utf-8", "cp1252":
        with suppress(LookupError, ValueError):
            if encoding in marked or not _UNTRUE.fullmatch(codecs.lookup(encoding).name):
                return data.decode(encoding)
    return data.decode("latin-1")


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
    def refuse_definitions(name: str, system: str | None, public: str | None, inner: int) -> None:
        if system or public or inner:
            raise DataError(
                f"{path} has a DOCTYPE with entities or outside references, which aren't read.\n"
                "Take the DOCTYPE out."
            )

    builder, parser = TreeBuilder(), expat.ParserCreate("utf-8")
    parser.StartDoctypeDeclHandler = refuse_definitions
    parser.StartElementHandler = lambda tag, _: builder.start(tag.lower(), {})
    parser.EndElementHandler = lambda tag: builder.end(tag.lower())
    parser.CharacterDataHandler = builder.data
    try:
        parser.Parse(read_text(path).strip("\0\ufeff \t\r\n").encode(errors="replace"), True)
    except expat.ExpatError as error:
        raise DataError(f"{path} is broken XML: {error}.\n{_MEND}") from None
    return builder.close()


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
