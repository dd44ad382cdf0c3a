"""Read the file in which wandb stores an offline run."""

import struct

from wandb.proto.wandb_internal_pb2 import Record

FILE_HEADER_BYTES = 7
BLOCK_BYTES = 32768
FRAGMENT_HEADER = struct.Struct("<IHB")  # checksum, length, kind
STARTS_A_RECORD = (1, 2)


def wandb_records(file):
    """Return the file's records. It is a LevelDB log: fragments of records, in blocks."""
    content = file.read_bytes()
    offset = FILE_HEADER_BYTES
    records = []
    while offset + FRAGMENT_HEADER.size <= len(content):
        left_in_block = -offset % BLOCK_BYTES
        if 0 < left_in_block < FRAGMENT_HEADER.size:
            offset += left_in_block
            continue
        _, length, kind = FRAGMENT_HEADER.unpack_from(content, offset)
        offset += FRAGMENT_HEADER.size
        if kind in STARTS_A_RECORD:
            records.append(b"")
        records[-1] += content[offset : offset + length]
        offset += length
    return [Record.FromString(record) for record in records]
