"""What a boolean mask means, recovered from its values.

Tokens are numbered through the whole batch, row after row, as variable-length flash attention numbers them.
"""

from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

# Flash attention takes about 1.6 times as long as cuDNN's for the same scores, and some time per token besides. A
# right-padded batch whose real tokens hold more than this share of the causal triangles is cheaper as plain causal.
_MOSTLY_REAL = 0.55
# Flash attention's backward allocates 128 rows of scratch for each segment, and its grid holds 65,535 of them.
_FEW_SEGMENTS, _TOKENS_PER_SEGMENT, _MOST_SEGMENTS = 256, 32, 65535


class Route(IntEnum):
    DENSE = 0
    FULL = 1
    """Every query sees every key."""
    CAUSAL = 2
    SEGMENTS = 3
    """Runs of queries, each causal (perhaps in a window) within its own run of keys."""
    BLOCKS = 4
    """Runs of queries, each of which sees all of its own run of keys."""


class Extent(NamedTuple):
    """The size of a table of segments."""

    bounds: int = 0
    """One more than the number of segments."""
    most_queries: int = 0
    most_keys: int = 0


class Header(NamedTuple):
    """What the host must know to launch a mask's kernels."""

    route: Route
    mask_batch: int = 0
    mask_queries: int = 0
    keyless: int = 0
    """Whether some query of a dense mask sees no key."""
    window: int = 0
    """The most keys that a query sees, or 0 for no limit."""
    padded: int = 0
    """How many queries lie past their segment's last key. They get a call of their own, which is not causal."""
    slots: int = 0
    """How many queries that call has: the padded ones, and under a window some blanks."""
    cudnn: int = 0
    """Whether PyTorch preferred cuDNN in the forward. The backward may run outside the `sdpa_kernel` that said no."""
    main: Extent = Extent()
    padding: Extent = Extent()

    def flat(self) -> list[int]:
        return [*self[:8], *self.main, *self.padding]

    @staticmethod
    def of(flat: list[int]) -> "Header":
        route, batch, queries, keyless, window, padded, slots, cudnn = flat[:8]
        main, padding = Extent(*flat[8:11]), Extent(*flat[11:])
        return Header(Route(route), batch, queries, keyless, window, padded, slots, cudnn, main, padding)


HEADER_LENGTH = len(Header(Route.DENSE).flat())


class Structure(NamedTuple):
    header: Header
    bounds: Tensor | None = None
    """int32: where the main call's segments start among the queries and among the keys, then the padding call's."""
    padded: Tensor | None = None
    """int64: the padded queries, and then their slots if there are blanks between them."""


class _Segment(NamedTuple):
    query: int
    queries: int
    key: int
    keys: int


def spans(mask: Tensor) -> Tensor:
    """Each query's first key, last key and number of keys, stacked. Inductor fuses this with the mask's making."""
    keys = mask.shape[-1]
    # In int64: a symbolic size is one, and Inductor's Triton code does not compile with it in an int32 reduction.
    key = torch.arange(keys, device=mask.device)
    first = torch.where(mask, key, keys).amin(-1)
    last = torch.where(mask, key, -1).amax(-1)
    return torch.stack((first.int(), last.int(), mask.sum(-1, dtype=torch.int32)))


def most_bounds(batch: int, queries: int) -> int:
    """The longest `Structure.bounds`: two tables of two lists, where each query may start a segment and two gaps."""
    return 4 * (3 * batch * queries + 3)


def recover(spans: Tensor, batch: int, queries: int, keys: int) -> Structure:
    """The structure of the mask with these `spans`, which are on the host and broadcast to [3, batch, queries]."""
    first, last, count = spans
    if queries == keys and not first.any():
        diagonal = torch.arange(queries, dtype=torch.int32, device=spans.device)
        if (last == diagonal).all() and (count == diagonal + 1).all():
            return Structure(Header(Route.CAUSAL))
    if (count == keys).all():
        return Structure(Header(Route.FULL))
    return _segmented(spans.expand(3, batch, queries), keys) or Structure(
        Header(Route.DENSE, spans.shape[1], spans.shape[2], keyless=int(not count.all()))
    )


def _segmented(spans: Tensor, keys: int) -> Structure | None:
    """Guess segments from where the spans stop overlapping, then check the guess against every query's span."""
    _, batch, queries = spans.shape
    row_start = torch.arange(batch, device=spans.device)[:, None] * keys
    first, last, count = (spans[0] + row_start).flatten(), (spans[1] + row_start).flatten(), spans[2].flatten()
    token = torch.arange(batch * queries, device=spans.device)
    if not count.all():
        token = count.nonzero()[:, 0]
        first, last, count = first[token], last[token], count[token]
    if not len(token) or not torch.equal(last - first + 1, count.long()):
        return None

    starts = torch.ones_like(token, dtype=torch.bool)
    starts[1:] = first[1:] > last[:-1]
    head = starts.nonzero()[:, 0]
    length = torch.diff(head, append=head.new_tensor([len(token)]))
    tail = head + length - 1
    if not torch.equal(token[tail] - token[head] + 1, length):
        return None

    low, high = first[head], last[tail]
    segment = starts.cumsum(0) - 1
    lowest, highest = low[segment], high[segment]
    diagonal = token + (last[head] - token[head])[segment]
    if not torch.equal(last, torch.minimum(diagonal, highest)):
        return None
    window = 0
    if not torch.equal(first, lowest):
        window = int((diagonal - first).max()) + 1
        if not torch.equal(first, torch.maximum(lowest, diagonal - window + 1)):
            return None

    whole = [_Segment(*row) for row in torch.stack((token[head], length, low, high - low + 1), 1).tolist()]
    real = (high - last[head] + 1).tolist()
    if not window and max(real) == 1:
        return _tabulate(Header(Route.BLOCKS), whole, [], batch * queries, batch * keys)

    causal = [each._replace(queries=n) for each, n in zip(whole, real, strict=True)]
    padding = [
        each._replace(query=each.query + n, queries=each.queries - n)
        for each, n in zip(whole, real, strict=True)
        if each.queries > n
    ]
    plain = (
        queries == keys
        and not window
        and len(token) == batch * queries
        and causal == [(row * queries, n, row * keys, n) for row, n in zip(range(batch), real, strict=False)]
        and sum(n * n for n in real) > _MOSTLY_REAL * batch * queries * queries
    )
    header = Header(Route.CAUSAL if plain else Route.SEGMENTS, window=window)
    return _tabulate(header, [] if plain else causal, padding, batch * queries, batch * keys)


def _tabulate(
    header: Header, main: list[_Segment], padding: list[_Segment], queries: int, keys: int
) -> Structure | None:
    """The padded queries are gathered for their call. Under a window every segment of it gets as many slots as the
    longest, because the kernel measures the window from a segment's end."""
    longest = max((each.queries for each in padding), default=0) if header.window else 0
    gathered, slots = [], 0
    for each in padding:
        gathered.append(each._replace(query=slots, queries=longest or each.queries))
        slots += gathered[-1].queries
    main_bounds, main_extent = _table(main, queries, keys)
    padding_bounds, padding_extent = _table(gathered, slots, keys)
    limit = min(max(_FEW_SEGMENTS, queries // _TOKENS_PER_SEGMENT), _MOST_SEGMENTS)
    if max(main_extent.bounds, padding_extent.bounds) > limit or slots > queries:
        return None
    padded = sum(each.queries for each in padding)
    runs = [(each.query, each.queries) for each in padding]
    if slots > padded:
        runs += [(slot.query, each.queries) for slot, each in zip(gathered, padding, strict=True)]
    return Structure(
        header._replace(padded=padded, slots=slots, main=main_extent, padding=padding_extent),
        torch.tensor(main_bounds + padding_bounds, dtype=torch.int32, device="cpu"),
        torch.cat([torch.arange(start, start + count, device="cpu") for start, count in runs]) if runs else None,
    )


def _table(segments: list[_Segment], queries: int, keys: int) -> tuple[list[int], Extent]:
    """Bounds that cover every query and key. A gap is a segment with no keys or no queries: kernels write it zeros."""
    if not segments:
        return [], Extent()
    corners = [(0, 0)]
    for each in (*segments, _Segment(queries, 0, keys, 0)):
        end = (each.query + each.queries, each.key + each.keys)
        for corner in ((each.query, corners[-1][1]), (each.query, each.key), end):
            if corner != corners[-1]:
                corners.append(corner)
    query_bounds, key_bounds = zip(*corners, strict=True)
    most_queries, most_keys = (max(b - a for a, b in pairwise(bounds)) for bounds in (query_bounds, key_bounds))
    return [*query_bounds, *key_bounds], Extent(len(corners), most_queries, most_keys)
