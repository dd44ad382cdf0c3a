"""Every random choice draws from a stream named by a key, so none depends on batching, ranks or a resume."""

import hashlib


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed that is the same for the same key on every machine."""
    return (
        int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little") >> 1
    )
