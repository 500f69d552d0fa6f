from .pictures import LabelledPath, ShardPlan, shuffled, write_pictures
from .replacing import Conversion
from .shards import Records, Shard, numbered_shards, shard_writer, single_shard, write_shards

__all__ = [
    "Conversion",
    "LabelledPath",
    "Records",
    "Shard",
    "ShardPlan",
    "numbered_shards",
    "shard_writer",
    "shuffled",
    "single_shard",
    "write_pictures",
    "write_shards",
]
