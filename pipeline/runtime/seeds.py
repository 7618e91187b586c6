"""Each random choice derives its seed from a key that identifies it, so a resume replays no earlier draws."""

import hashlib


def derive_seed(*key: int | str | tuple[int, ...]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())
