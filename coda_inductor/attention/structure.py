"""What a mask means, recovered from its values.

Tokens are numbered through the whole batch, row after row, as variable-length flash attention numbers them.
"""

import functools
from collections.abc import Sequence
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coda_inductor.attention.form import ABSORBING, HIDDEN, Fill
from coda_inductor.operands import precise

# FlashAttention-2 takes about 1.6 times as long as cuDNN's for the same scores, and some time per token besides. A
# right-padded batch whose real tokens hold more than this share of the causal triangles is cheaper as plain causal.
_MOSTLY_REAL = 0.55
# Flash attention's backward allocates 128 rows of scratch for each segment, and its grid holds 65,535 of them.
_FEW_SEGMENTS, _TOKENS_PER_SEGMENT, _MOST_SEGMENTS = 256, 32, 65535
_WORTH_TRIMMING = 0.1
"""The share of the scores whose omission repays a look at their queries' gradient."""


class Route(IntEnum):
    DENSE = 0
    FULL = 1
    """Every query sees every key."""
    CAUSAL = 2
    SEGMENTS = 3
    """Runs of queries, each causal (perhaps in a window) within its own run of keys."""
    BLOCKS = 4
    """Runs of queries, each of which sees all of its own run of keys."""


class Keyless(IntEnum):
    NONE = 0
    VOID = 1
    """All that is added to their scores is -inf."""
    LEVEL = 2
    """It makes each one's scores the same finite number."""
    OTHER = 3


class Extent(NamedTuple):
    """The size of a table of segments."""

    bounds: int = 0
    """One more than the number of segments."""
    most_queries: int = 0
    most_keys: int = 0
    scores: int = 0
    square: int = 0
    """Whether queries and keys have the same bounds."""


class Header(NamedTuple):
    """What the host must know to launch a mask's kernels."""

    route: Route
    scores: int = 0
    """How many of one head's are not hidden."""
    keyless: int = 0
    """What the queries that see no key are like: a `Keyless`."""
    sunk: int = 0
    """Whether the biases put all scores of another query, in some head, nearly as low."""
    real: int = 0
    """A bit for each bias that does more than hide keys."""
    mask_batch: int = 0
    mask_queries: int = 0
    """The sizes of its bits, if those are needed."""
    window: int = 0
    """The most keys that a query sees, or 0 for no limit."""
    padded: int = 0
    """How many queries lie past their segment's last key. They get a call of their own, which is not causal."""
    slots: int = 0
    """How many queries that call has: the padded ones, and under a window some blanks."""
    cudnn: int = 0
    """Whether PyTorch preferred cuDNN in the forward. The backward may run outside the `sdpa_kernel` that said no."""
    batch: int = 0
    """Where tokens arrive as one row, how many rows they stand for. Zero if only the live ones arrive."""
    trailing: int = 0
    """How many queries of `Route.BLOCKS` lie past their segment's last key, if a backward should try to omit them."""
    main: Extent = Extent()
    padding: Extent = Extent()
    in_place: Extent = Extent()
    """The padded queries' segments among all tokens, for a kernel that can write only those."""

    def flat(self) -> list[int]:
        return [*self[:-3], *self.main, *self.padding, *self.in_place]

    @staticmethod
    def of(flat: list[int]) -> "Header":
        size = len(Extent._fields)
        numbers, extents = flat[: -3 * size], (flat[len(flat) - i * size :][:size] for i in (3, 2, 1))
        return Header._make([Route(numbers[0]), *numbers[1:], *map(Extent._make, extents)])


HEADER_LENGTH = len(Header(Route.DENSE).flat())


class Structure(NamedTuple):
    header: Header
    bounds: Tensor | None = None
    """int32: where the main call's segments start among the queries and among the keys, then the padding call's.

    Last come those of `Header.in_place`, and how many queries of each it writes. With trailing queries, the main
    call's are followed by its query bounds without those.
    """
    padded: Tensor | None = None
    """int64: the padded or the trailing queries, and then their slots if there are blanks between them."""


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


def measures(keep: Tensor, biases: Sequence[Tensor], fill: Fill) -> Tensor:
    """The `spans` of a mask. With biases there follow, for each query: `Header.sunk`, `Keyless`, and `Header.real`."""
    if not biases:
        return spans(keep)
    added = fill.added(keep[:, None], biases, functools.reduce(torch.promote_types, (x.dtype for x in biases)))
    visible, high, low = (~(added <= HIDDEN)).any(1), precise(added.amax(-1)), precise(added.amin(-1))
    found = spans(visible)
    keyless, void = found[2] == 0, (high == -torch.inf).all(1)
    level = ((high == low) & (high <= ABSORBING) & (high > -torch.inf)).all(1)
    kind = torch.where(void, Keyless.VOID.value, torch.where(level, Keyless.LEVEL.value, Keyless.OTHER.value)) * keyless
    real = [((bias != 0).any(1) & visible).any(-1) for bias in biases]
    return torch.cat((found, torch.stack([x.int() for x in ((high <= HIDDEN / 2).any(1) & ~keyless, kind, *real)])))


def most_bounds(batch: int, queries: int) -> int:
    """The longest `Structure.bounds`: seven lists, in which each query may start a segment and two gaps."""
    return 7 * (3 * batch * queries + 3)


def recover(measured: Tensor, batch: int, queries: int, keys: int) -> Structure:
    """The structure of the mask with these `measures`, which are on the host and broadcast to [..., batch, queries].

    The GPU is idle meanwhile, and on so few numbers NumPy takes a fraction of PyTorch's time.
    """
    first, last, count, *more = np.broadcast_to(measured.numpy(), (len(measured), batch, queries))
    structure = _recover(first, last, count, keys)
    header = structure.header._replace(scores=int(count.sum(dtype=np.int64)), keyless=int(not count.all()))
    if more:
        kinds = {kind for kind in Keyless if kind and (more[1] == kind).any()}
        keyless = Keyless.OTHER if len(kinds) > 1 else max(kinds, default=Keyless.NONE)
        real = sum(bool(flags.any()) << i for i, flags in enumerate(more[2:]))
        header = header._replace(keyless=int(keyless), sunk=int(more[0].any()), real=real)
    return structure._replace(header=header)


def _recover(first: np.ndarray, last: np.ndarray, count: np.ndarray, keys: int) -> Structure:
    if first.shape[1] == keys and not first.any():
        diagonal = np.arange(keys, dtype=np.int32)
        if (last == diagonal).all() and (count == diagonal + 1).all():
            return Structure(Header(Route.CAUSAL))
    if (count == keys).all():
        return Structure(Header(Route.FULL))
    return _segmented(first, last, count, keys) or Structure(Header(Route.DENSE))


def _segmented(first: np.ndarray, last: np.ndarray, count: np.ndarray, keys: int) -> Structure | None:
    """Guess segments from where the spans stop overlapping, then check the guess against every query's span."""
    batch, queries = first.shape
    row_start = np.arange(batch)[:, None] * keys
    first, last, count = (first + row_start).ravel(), (last + row_start).ravel(), count.ravel()
    token = np.arange(batch * queries)
    if not count.all():
        token = count.nonzero()[0]
        first, last, count = first[token], last[token], count[token]
    if not len(token) or (last - first + 1 != count).any():
        return None

    head = np.concatenate(([0], (first[1:] > last[:-1]).nonzero()[0] + 1))
    length = np.diff(head, append=len(token))
    tail = head + length - 1
    if (token[tail] - token[head] + 1 != length).any():
        return None

    low, high = first[head], last[tail]
    lowest, diagonal = low.repeat(length), token + (last[head] - token[head]).repeat(length)
    if (last != np.minimum(diagonal, high.repeat(length))).any():
        return None
    window = 0
    if (first != lowest).any():
        window = int((diagonal - first).max()) + 1
        if (first != np.maximum(lowest, diagonal - window + 1)).any():
            return None

    whole = [_Segment(*row) for row in np.stack((token[head], length, low, high - low + 1), 1).tolist()]
    real = (high - last[head] + 1).tolist()
    if not window and max(real) == 1:
        trimmed = _with_trailing(whole, batch * queries) if queries == keys else None
        return trimmed or _tabulate(Header(Route.BLOCKS), whole, [], batch * queries, batch * keys)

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
    return _tabulate(header, causal, padding, batch * queries, batch * keys)


def _with_trailing(whole: list[_Segment], tokens: int) -> Structure | None:
    """Each segment's trailing queries can be handed to the next one, which has no keys. So every segment keeps its
    place in the table, on which its dropout depends."""
    if any(each.query != each.key or each.queries < each.keys for each in whole):
        return None
    scores = sum(each.queries * each.keys for each in whole)
    trimmed = [_Segment(query, keys, key, keys) for query, _, key, keys in whole]
    found = _tabulate(Header(Route.BLOCKS), trimmed, [], tokens, tokens)
    if found is None or found.bounds is None or found.header.main.scores > (1 - _WORTH_TRIMMING) * scores:
        return None
    query_bounds, key_bounds = (half.tolist() for half in found.bounds.chunk(2))
    stops = {(each.key + each.keys,) * 2: each.query + each.queries for each in whole}
    untrimmed = [stops.get(corner, corner[0]) for corner in zip(query_bounds, key_bounds, strict=True)]
    trailing = _listed([(each.query + each.keys, each.queries - each.keys) for each in whole])
    most = max(found.header.main.most_queries, *(each.queries for each in whole))
    main = found.header.main._replace(most_queries=most, scores=scores, square=0)
    bounds = found.bounds.new_tensor(untrimmed + key_bounds + query_bounds)
    return Structure(found.header._replace(trailing=len(trailing), main=main), bounds, trailing)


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
    own_bounds, own_extent = _table([] if header.window else padding, queries, keys)
    sides = pairwise(own_bounds[: own_extent.bounds]), pairwise(own_bounds[own_extent.bounds :])
    used = [(stop - start) * (last > first) for (start, stop), (first, last) in zip(*sides, strict=True)]
    limit = min(max(_FEW_SEGMENTS, queries // _TOKENS_PER_SEGMENT), _MOST_SEGMENTS)
    if max(main_extent.bounds, padding_extent.bounds) > limit or slots > queries:
        return None
    padded = sum(each.queries for each in padding)
    runs = [(each.query, each.queries) for each in padding]
    if slots > padded:
        runs += [(slot.query, each.queries) for slot, each in zip(gathered, padding, strict=True)]
    return Structure(
        header._replace(padded=padded, slots=slots, main=main_extent, padding=padding_extent, in_place=own_extent),
        torch.tensor(main_bounds + padding_bounds + own_bounds + used, dtype=torch.int32, device="cpu"),
        _listed(runs) if runs else None,
    )


def _listed(runs: list[tuple[int, int]]) -> Tensor:
    """The positions in runs of a start and a length."""
    return torch.from_numpy(np.concatenate([np.arange(start, start + count, dtype=np.int64) for start, count in runs]))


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
    scores, square = sum(each.queries * each.keys for each in segments), query_bounds == key_bounds
    return [*query_bounds, *key_bounds], Extent(len(corners), most_queries, most_keys, scores, int(square))
