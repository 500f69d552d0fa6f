from .archive import Member, open_archive, plain_member
from .reading import (
    CHUNK_BYTES,
    FETCH_AGAIN,
    START_BYTES,
    file_size,
    read_start,
    refuse_placeholder,
)
from .search import files_by_depth, is_junk, visible_entries
from .staging import refuse_half_replaced, resumable, staged, write_file
from .unzip import is_gzip, unzip_errors, unzipped

__all__ = [
    "CHUNK_BYTES",
    "FETCH_AGAIN",
    "START_BYTES",
    "Member",
    "file_size",
    "files_by_depth",
    "is_gzip",
    "is_junk",
    "open_archive",
    "plain_member",
    "read_start",
    "refuse_half_replaced",
    "refuse_placeholder",
    "resumable",
    "staged",
    "unzip_errors",
    "unzipped",
    "visible_entries",
    "write_file",
]
