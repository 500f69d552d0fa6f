from .pictures import LabelledPath, Layout, shuffled, write_pictures
from .replacing import Replacement
from .shards import Records, Shard, numbered_shards, shard_writer, single_shard, write_shards

__all__ = [
    "LabelledPath",
    "Layout",
    "Records",
    "Replacement",
    "Shard",
    "numbered_shards",
    "shard_writer",
    "shuffled",
    "single_shard",
    "write_pictures",
    "write_shards",
]
