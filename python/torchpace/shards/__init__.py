"""A slow dataset as shards, in WebDataset's tar format."""

from ._dataset import ShardDataset
from ._index import index
from ._pack import pack

__all__ = ["ShardDataset", "index", "pack"]
