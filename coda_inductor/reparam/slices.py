"""The chunks in which a backward goes through a vocabulary."""

MULTIPLE = 256
"""Chunks are whole tiles, but for the last."""
NARROWEST = 8192
"""Below this, reading and writing the fp32 sum between chunks no longer hides behind the chunk's GEMM."""
MOST = 8
_WAVES = 33 * MULTIPLE
"""The tiles of such a slice of the weight's gradient keep all 132 multiprocessors of an H100 busy to the end."""


def chunks(size: int) -> list[slice]:
    """Equal slices that cover `size`, and a last one that may be shorter."""
    count = min(MOST, -(-size // NARROWEST))
    step = -(-size // (count * MULTIPLE)) * MULTIPLE
    if -step % _WAVES <= step // 16:
        step += -step % _WAVES
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]
