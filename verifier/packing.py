"""Serialises plain data and arrays as MessagePack in a Zstandard frame. Reading runs no code."""

from compression import zstd
from typing import Any

import msgpack
import numpy as np

MAX_BYTES = 2**31
_MAX_ITEMS = 5_000_000
_ARRAY_EXTENSION = 1  # the extension type, whose payload is [element type, shape, row-major bytes]
_ELEMENT_TYPES = "|u1", "<u2", "<i4", "<i8", "<f4", "<f8"


def pack(value: Any) -> bytes:
    """Serialise `value`, which consists of plain data and NumPy arrays."""
    return zstd.compress(msgpack.packb(value, default=_encode_array), level=1)


def _encode_array(array: Any) -> msgpack.ExtType:
    return msgpack.ExtType(
        _ARRAY_EXTENSION, msgpack.packb([array.dtype.str, array.shape, array.tobytes()])
    )


def unpack(data: bytes) -> Any:
    """Deserialise `data`. Raise ValueError if it is damaged or exceeds a size limit."""
    item_count = 0

    def count_items(container: Any) -> Any:
        nonlocal item_count
        item_count += len(container) + 1
        if item_count > _MAX_ITEMS:
            raise ValueError(f"it has more than {_MAX_ITEMS:,} items")
        return container

    try:
        size = zstd.get_frame_info(data).decompressed_size
        if size is None or size > MAX_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_BYTES // 2**30} GiB")
        hooks = {"ext_hook": _decode_array, "list_hook": count_items, "object_hook": count_items}
        decompressor = zstd.ZstdDecompressor()  # reads one frame, whose size is checked
        content = decompressor.decompress(data)
        if not decompressor.eof:
            raise ValueError("it is truncated")
        return msgpack.unpackb(content, max_array_len=_MAX_ITEMS, **hooks)
    except (zstd.ZstdError, TypeError) as error:
        raise ValueError(error) from error


def _decode_array(code: int, data: bytes) -> Any:
    element_type, shape, content = msgpack.unpackb(data, max_array_len=3, max_map_len=0)
    if code != _ARRAY_EXTENSION or element_type not in _ELEMENT_TYPES:
        raise ValueError(f"it contains an array of an unknown type: {element_type!r:.40}")
    return np.frombuffer(content, element_type).reshape(shape)
