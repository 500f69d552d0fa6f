"""Decides whether a conversion may replace what its folder holds, and keeps the folder's record.

It may if the record shows the same data set, whose sources are still there. Where the record
doesn't show that, or there is none, it may if it gives the earlier images and labels again.
"""

import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .._errors import DataError
from .._files import staged
from .._format import (
    CLASSES_FILE,
    HEADER,
    Shape,
    could_name,
    encode_classes,
    is_labels_name,
    parse_header,
    partners,
    set_classes_aside,
)
from .record import Conversion, Record, read_record, sample, stamp, write_record
from .shards import Shard

if TYPE_CHECKING:
    from .compare import Examples
    from .pictures import LabelledPath

_MEND = "Name another folder for the output, or add --force to replace it."


@dataclass(kw_only=True)
class Replacement:
    """A converter's run. What it learns only by converting, it sets inside the `staged` block."""

    out: Path
    prefix: str
    pattern: str
    """Of the names that are this run's to write or remove."""
    force: bool
    data_set: str = ""
    """Its name, or for pictures their folder. Without one, only the content can tell."""
    files: Sequence[Path] = ()
    pictures: Sequence["LabelledPath"] = ()
    """The sources are either files in a published format, or these."""
    deletes_sources: bool = False
    shards: Sequence[Shard] = ()
    classes: Sequence[str] | None = None
    leaves_classes: bool = False

    @contextmanager
    def staged(self, *, sync: bool = True) -> Iterator[Path]:
        """Gives the folder to write the shards in."""
        with staged(self.out, sync=sync, prepare=self._prepare) as folder:
            self._refuse_at_sight(self._earlier(), read_record(self.out))
            yield folder

    def _prepare(self, folder: Path) -> list[str]:
        """Looks again, since another run may have finished meanwhile."""
        earlier, record = self._earlier(), read_record(self.out)
        self._refuse_at_sight(earlier, record)
        conversion = self._conversion(earlier, record)
        same = self._repeats(conversion)
        if earlier and not same and not self.force:
            if not self._gives_again(earlier, folder):
                raise self._other_data(earlier, conversion)
            same = True

        stale = [path.name for path in earlier]
        paths = [*self.files, *(Path(picture.path) for picture in sample(self.pictures))]
        sources = {str(path.resolve()): stamp(path) for path in paths}
        files = {path.name: stamp(path) for path in sorted(folder.iterdir())}
        record.conversions[self.prefix] = Conversion(
            self.data_set, sources, self.deletes_sources, files
        )
        if not self.leaves_classes:
            content = encode_classes(self.classes) if self.classes else None
            if self._stage_classes(folder, content, record, same):
                stale.append(CLASSES_FILE)
            record = Record(record.conversions, self.prefix, _crc(content))
        write_record(folder, record)
        return stale

    def _earlier(self) -> list[Path]:
        names = sorted(name for name in os.listdir(self.out) if re.fullmatch(self.pattern, name))
        return [self.out / name for name in names if (self.out / name).is_file()]

    def _conversion(self, earlier: Sequence[Path], record: Record) -> Conversion | None:
        """The one that wrote these files."""
        found = record.conversions.get(self.prefix)
        if found and earlier and all(found.files.get(p.name) == stamp(p) for p in earlier):
            return found
        return None

    def _repeats(self, conversion: Conversion | None) -> bool:
        """People weed out or edit some pictures and convert again, so half may be lost."""
        if not conversion or not self.data_set or conversion.data_set != self.data_set:
            return False
        lost = conversion.lost_sources()
        return not conversion.deleted and 2 * len(lost) <= len(conversion.sources)

    def _refuse_at_sight(self, earlier: Sequence[Path], record: Record) -> None:
        """Refuses what can be told without converting."""
        for labels in filter(is_labels_name, earlier):
            for images in partners(labels):
                if not re.fullmatch(self.pattern, images.name):
                    raise DataError(
                        f"{labels} has the labels of {images.name}, and would be replaced.\n"
                        "Name another folder for the output, or give convert_jpeg another prefix."
                    )
        if self.force:
            return
        for path in earlier:
            with path.open("rb") as file:
                start = file.read(HEADER.size)
            if start and not parse_header(start):
                raise DataError(f"{path} is no converter's file, and would be replaced.\n{_MEND}")
        conversion = self._conversion(earlier, record)
        if conversion and conversion.deleted:
            raise DataError(
                f"{earlier[0]} is the only copy of pictures that -d deleted from "
                f"{conversion.data_set}, and would be replaced.\nGive another prefix or folder "
                "for the output, or add --force to replace it."
            )
        if conversion and self.pictures and not self._repeats(conversion):
            # Pictures that were only moved have kept their sizes.
            sizes = {os.path.getsize(path) for path, _ in self.pictures if os.path.isfile(path)}
            if not sizes.issuperset(own.size for own in conversion.sources.values()):
                raise self._other_data(earlier, conversion)

    def _gives_again(self, earlier: Sequence[Path], folder: Path) -> bool:
        # Few runs get here, and the others start sooner without these imports.
        from .compare import all_among, examples_in

        def examples(shape: Shape) -> "Examples":
            if shape == self.shards[0].header.shape:
                return examples_in(folder, self.shards)
            if not self.pictures or shape[0] != 3:
                return ()
            from .pictures import decoded

            return decoded(self.pictures, shape)

        return all_among([path for path in earlier if not is_labels_name(path)], examples)

    def _other_data(self, earlier: Sequence[Path], conversion: Conversion | None) -> DataError:
        what = "other images or labels than these sources give"
        if conversion and (lost := conversion.lost_sources()):
            what = f"what may be the only copy of changed or missing sources, such as {lost[0]}"
        elif conversion and conversion.data_set:
            what = f"another data set, from {conversion.data_set}"
        more = f", with {len(earlier) - 1:,} more" if len(earlier) > 1 else ""
        return DataError(
            f"{self.out} holds {what}.\nThis would replace {earlier[0].name}{more}. {_MEND}"
        )

    def _stage_classes(
        self, folder: Path, content: bytes | None, record: Record, same: bool
    ) -> bool:
        """Tells whether the earlier `classes.txt` goes."""
        path = self.out / CLASSES_FILE
        if path.is_file() and (earlier := path.read_bytes()) != content:
            unchanged = (record.classes_prefix, record.classes_crc) == (self.prefix, _crc(content))
            # Somebody has given these very classes names of their own.
            if same and unchanged and could_name(earlier, self.classes):
                return False
            if content is None or _crc(earlier) != record.classes_crc:
                set_classes_aside(self.out, folder)
        if content is not None:
            (folder / CLASSES_FILE).write_bytes(content)
        return True


def _crc(content: bytes | None) -> int | None:
    return None if content is None else zlib.crc32(content)
