class Bytes: ...

class Block:
    @property
    def is_sound(self) -> bool: ...

class Reader:
    def __init__(self, index: bytes, threads: int, /) -> None: ...
    def submit(
        self,
        shard: bytes,
        offset: int,
        size: int,
        unpacked_size: int,
        records_offset: int,
        count: int,
        first_wanted: int,
        wanted: int,
        is_packed: bool,
    ) -> Block: ...
    def take(self, block: Block, position: int, /) -> dict[str, bytes | bytearray | memoryview]: ...

def unpack(
    records: bytes, tar: bytes | memoryview, unpacked_size: int, is_packed: bool
) -> Block: ...
def take(block: Block, position: int, /) -> dict[str, bytes | bytearray | memoryview]: ...
