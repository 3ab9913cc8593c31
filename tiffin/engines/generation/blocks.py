"""Tracks which blocks of the KV cache are held, and which prefix each block continues."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Hashable

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def first_key(salt: str) -> bytes:
    """Starts a chain of keys. It is a hash of its own kind, so that no salt can stand for another's prefix."""
    return hashlib.blake2b(salt.encode(errors="surrogatepass"), digest_size=16, person=b"salt").digest()


def prefix_key(previous: bytes, tokens: list[int], images: bytes) -> bytes:
    """Returns a block's key. The hash is cryptographic, because a collision would give one caller another's context."""
    return hashlib.blake2b(previous + array("i", tokens).tobytes() + images, digest_size=16).digest()


class BlockPool:
    """KV blocks, or slots of state. A published one stays cached after its last holder, until its place is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: Counter[int] = Counter()
        self._empty = list(reversed(range(size)))  # This is a stack, so that untouched memory stays untouched.
        self._idle: OrderedDict[int, None] = OrderedDict()  # The block that was held least recently is first.
        self._by_key: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    def take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_key[self._keys.pop(block)]
        self._holders[block] = 1
        return block

    def find(self, key: Hashable) -> int | None:
        return self._by_key.get(key)

    def is_held(self, block: int) -> bool:
        return block in self._holders

    def share(self, block: int) -> None:
        self._idle.pop(block, None)
        self._holders[block] += 1

    def publish(self, block: int, key: Hashable) -> None:
        """Offers a full block for reuse under its key. Nobody may write to it again."""
        if key not in self._by_key:
            self._by_key[key], self._keys[block] = block, key

    def forget(self, key: Hashable) -> None:
        """Withdraws what was published under the key, so that its place is taken before any cached one."""
        if (block := self._by_key.pop(key, None)) is not None:
            del self._keys[block]
            if block in self._idle:
                del self._idle[block]
                self._empty.append(block)

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if not self._holders[block]:
            del self._holders[block]
            if block in self._keys:
                self._idle[block] = None
            else:
                self._empty.append(block)
