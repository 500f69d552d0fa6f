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
    back_up_classes,
    encode_classes,
    has_name_for_each,
    is_labels_name,
    paired_files,
    parse_header,
)
from .record import Record, RecordEntry, read_record, sample, stamp, write_record
from .shards import Shard

if TYPE_CHECKING:
    from .compare import Examples
    from .pictures import LabelledPath

_ADVICE = "Name another folder for the output, or add --force to replace it."


@dataclass(kw_only=True)
class Conversion:
    """A converter's run. Fields that only converting reveals are set inside the `staged` block."""

    out: Path
    prefix: str
    pattern: str
    """A regular expression for the files that this run may write or remove."""
    force: bool
    data_set: str = ""
    """The data set's name, or the pictures' folder. Without it, only content identifies it."""
    files: Sequence[Path] = ()
    pictures: Sequence["LabelledPath"] = ()
    """The sources are either files in a published format, or these."""
    deletes_sources: bool = False
    shards: Sequence[Shard] = ()
    classes: Sequence[str] | None = None
    keeps_classes_file: bool = False

    @contextmanager
    def staged(self, *, sync: bool = True) -> Iterator[Path]:
        """Gives the folder to write the shards in."""
        with staged(self.out, sync=sync, prepare=self._prepare) as folder:
            self._refuse_early(self._earlier_files(), read_record(self.out))
            yield folder

    def _prepare(self, folder: Path) -> list[str]:
        """Stages the record and `classes.txt`, and returns the names of the files to remove.

        It repeats the checks under the folder's lock, since another run may have finished
        meanwhile.
        """
        earlier, record = self._earlier_files(), read_record(self.out)
        self._refuse_early(earlier, record)
        entry = self._entry_for(earlier, record)
        same = self._has_same_sources(entry)
        if earlier and not same and not self.force:
            if not self._reproduces(earlier, folder):
                raise self._other_data_error(earlier, entry)
            same = True

        stale = [path.name for path in earlier]
        paths = [*self.files, *(Path(picture.path) for picture in sample(self.pictures))]
        sources = {str(path.resolve()): stamp(path) for path in paths}
        files = {path.name: stamp(path) for path in sorted(folder.iterdir())}
        record.conversions[self.prefix] = RecordEntry(
            self.data_set, sources, self.deletes_sources, files
        )
        if not self.keeps_classes_file:
            content = encode_classes(self.classes) if self.classes else None
            if self._stage_classes(folder, content, record, same):
                stale.append(CLASSES_FILE)
            record = Record(record.conversions, self.prefix, _crc(content))
        write_record(folder, record)
        return stale

    def _earlier_files(self) -> list[Path]:
        names = sorted(name for name in os.listdir(self.out) if re.fullmatch(self.pattern, name))
        return [self.out / name for name in names if (self.out / name).is_file()]

    def _entry_for(self, earlier: Sequence[Path], record: Record) -> RecordEntry | None:
        """The record's entry for these files, if they are still as it wrote them."""
        found = record.conversions.get(self.prefix)
        if found and earlier and all(found.files.get(p.name) == stamp(p) for p in earlier):
            return found
        return None

    def _has_same_sources(self, entry: RecordEntry | None) -> bool:
        """Whether the entry is of this data set, with at least half of its sources unchanged.

        People weed out or edit some pictures and convert again, so not all need to be.
        """
        if not entry or not self.data_set or entry.data_set != self.data_set:
            return False
        lost = entry.lost_sources()
        return not entry.deleted and 2 * len(lost) <= len(entry.sources)

    def _refuse_early(self, earlier: Sequence[Path], record: Record) -> None:
        """Raises for the conflicts that show without converting anything."""
        for labels in filter(is_labels_name, earlier):
            for images in paired_files(labels):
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
                raise DataError(f"{path} is no converter's file, and would be replaced.\n{_ADVICE}")
        entry = self._entry_for(earlier, record)
        if entry and entry.deleted:
            raise DataError(
                f"{earlier[0]} is the only copy of pictures that -d deleted from "
                f"{entry.data_set}, and would be replaced.\nGive another prefix or folder "
                "for the output, or add --force to replace it."
            )
        if entry and self.pictures and not self._has_same_sources(entry):
            # Pictures that were only moved have kept their sizes.
            sizes = {os.path.getsize(path) for path, _ in self.pictures if os.path.isfile(path)}
            if not sizes.issuperset(source.size for source in entry.sources.values()):
                raise self._other_data_error(earlier, entry)

    def _reproduces(self, earlier: Sequence[Path], folder: Path) -> bool:
        """Whether the new output has the earlier files' images and labels."""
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

    def _other_data_error(self, earlier: Sequence[Path], entry: RecordEntry | None) -> DataError:
        what = "other images or labels than these sources give"
        if entry and (lost := entry.lost_sources()):
            what = f"what may be the only copy of changed or missing sources, such as {lost[0]}"
        elif entry and entry.data_set:
            what = f"another data set, from {entry.data_set}"
        more = f", with {len(earlier) - 1:,} more" if len(earlier) > 1 else ""
        return DataError(
            f"{self.out} holds {what}.\nThis would replace {earlier[0].name}{more}. {_ADVICE}"
        )

    def _stage_classes(
        self, folder: Path, content: bytes | None, record: Record, same: bool
    ) -> bool:
        """Stages the new `classes.txt`, and returns whether the earlier one is to be removed."""
        path = self.out / CLASSES_FILE
        if path.is_file() and (earlier := path.read_bytes()) != content:
            unchanged = (record.classes_prefix, record.classes_crc) == (self.prefix, _crc(content))
            # The user has renamed these same classes by hand, so their file stays.
            if same and unchanged and has_name_for_each(earlier, self.classes):
                return False
            if content is None or _crc(earlier) != record.classes_crc:
                back_up_classes(self.out, folder)
        if content is not None:
            (folder / CLASSES_FILE).write_bytes(content)
        return True


def _crc(content: bytes | None) -> int | None:
    return None if content is None else zlib.crc32(content)
