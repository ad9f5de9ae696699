"""A slow dataset as compressed shards, in WebDataset's tar format."""

from ._dataset import ShardDataset
from ._pack import pack

__all__ = ["ShardDataset", "pack"]
