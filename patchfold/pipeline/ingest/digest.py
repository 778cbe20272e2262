"""Row hashes that are independent of chunking and numeric dtype, and order-dependent digests of row sequences.

Stores hold these values, so none of them may change.
"""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import xxhash

from patchfold.landmark.numerics.jit import helper, kernel
from patchfold.storage.sources import Source

MODULUS = 1 << 64
BLOCK_BYTES = 16 << 20


def digest_source(source: Source) -> str:
    """Return the digest of the features of `source`, in hexadecimal."""
    total = start = 0
    for block in source.iter_blocks(0, source.n_rows, BLOCK_BYTES):
        total, start = total + digest_rows(block, start), start + len(block)
    return format_digest(total)


def digest_rows(block: np.ndarray, first_row: int) -> int:
    """Return the digest of `block`, which starts at `first_row`. Digests of blocks add up, modulo MODULUS."""
    no_hashes = np.empty(0, np.uint64)
    return int(_digest_block(_to_readonly(block), first_row, _generate_keys(block.shape[1]), no_hashes))


def hash_readings(block: np.ndarray) -> np.ndarray:
    """Return the hash of each row of `block` from which digests are built. Collisions are as likely as 2 ** -32."""
    hashes = np.empty(len(block), np.uint64)
    _digest_block(_to_readonly(block), 0, _generate_keys(block.shape[1]), hashes)
    return hashes


def hash_features(block: np.ndarray) -> np.ndarray:
    """Return a hash of each row of `block` for an index, which compares all pairs of rows and needs all 64 bits."""
    hashes = np.empty(len(block), np.uint64)
    _hash_block(_to_readonly(block), _generate_keys(block.shape[1]), hashes)
    return hashes


def hash_columns(columns: Iterable[np.ndarray], n_rows: int) -> np.ndarray:
    """Return a hash of each row of `columns`, which hold text, times or numbers. Without columns it is 0."""
    hashes = np.zeros(n_rows, np.uint64)
    for values in columns:
        if values.dtype.kind in "OTU":
            texts = (text.encode(errors="surrogatepass") for text in values.tolist())
            bits = np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64, n_rows)
        elif values.dtype.kind == "f":
            bits = hash_readings(values[:, None])
        else:
            bits = values.astype(np.int64).view(np.uint64)
        hashes = mix_bits(hashes + bits + np.uint64(1))
    return hashes


def compute_prefix_digests(hashes: np.ndarray, first_row: int = 0) -> np.ndarray:
    """Return the digest of each prefix of `hashes`, from the empty one on, with shape (len(hashes) + 1,)."""
    digests = np.zeros(len(hashes) + 1, np.uint64)
    row_indices = np.arange(first_row, first_row + len(hashes), dtype=np.uint64)
    np.cumsum(mix_bits(hashes + mix_bits(row_indices)), out=digests[1:])
    return digests


def digest_hashes(hashes: np.ndarray, first_row: int = 0) -> int:
    """Return the digest of `hashes`. For `hash_readings(block)` it equals `digest_rows(block, first_row)`."""
    return int(compute_prefix_digests(hashes, first_row)[-1])


def compute_prefix_metadata_digests(hashes: np.ndarray, first_row: int = 0) -> np.ndarray:
    """Return prefix digests of `hashes` from `hash_columns`. They are 0 without columns, which takes no pass."""
    row_indices = np.arange(first_row, first_row + len(hashes), dtype=np.uint64)
    return np.append(np.uint64(0), np.cumsum(hashes * (mix_bits(row_indices) | np.uint64(1))))


def digest_metadata(hashes: np.ndarray, first_row: int = 0) -> int:
    return int(compute_prefix_metadata_digests(hashes, first_row)[-1])


def format_digest(digest: int) -> str:
    return f"{digest % MODULUS:016x}"


def mix_bits(bits: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's finalizer, a bijection of uint64."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


_mix_scalar = helper(mix_bits)


def _to_readonly(block: np.ndarray) -> np.ndarray:
    """Return a contiguous, read-only view of `block`, so that Numba compiles one signature per dtype."""
    block = np.ascontiguousarray(block).view()
    block.flags.writeable = False
    return block


@lru_cache(maxsize=8)
def _generate_keys(n_features: int) -> np.ndarray:
    """Return a random key per feature. RandomState's stream is the same in every NumPy version."""
    return np.random.RandomState(0).randint(0, MODULUS, size=n_features, dtype=np.uint64)


@kernel
def _digest_block(block: np.ndarray, first_row: int, keys: np.ndarray, hashes: np.ndarray) -> np.uint64:
    """Hash each row with UMAC's NH, which vectorizes, into `hashes` unless that is empty. Return the digest."""
    low_mask, half_width = np.uint64(0xFFFFFFFF), np.uint64(32)
    total = np.uint64(0)
    for row in range(block.shape[0]):
        row_hash = np.uint64(0)
        for column in range(block.shape[1]):
            value = np.float64(block[row, column])
            bits = np.float64(value if value == value else np.nan).view(np.uint64) + keys[column]
            row_hash += (bits & low_mask) * (bits >> half_width)
        total += _mix_scalar(row_hash + _mix_scalar(np.uint64(first_row + row)))
        if len(hashes):
            hashes[row] = row_hash
    return total


@kernel
def _hash_block(block: np.ndarray, keys: np.ndarray, hashes: np.ndarray) -> None:
    for row in range(block.shape[0]):
        row_hash = np.uint64(0)
        for column in range(block.shape[1]):
            value = np.float64(block[row, column]) + 0.0  # converts -0.0 to 0.0
            row_hash += _mix_scalar(
                np.float64(value if value == value else np.nan).view(np.uint64) + keys[column]
            )
        hashes[row] = row_hash
