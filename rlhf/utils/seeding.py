"""Every random choice draws from a stream that a key names.

So no result depends on batching, on the number of ranks or on a resume.
"""

import hashlib


def derive_seed(*key: int | str) -> int:
    """Return a 63-bit seed that is the same for the same key on every machine."""
    return (
        int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little") >> 1
    )
