"""Small functions that spell a pattern, each beside near misses, with what must be matched and declined in it."""

from patterns.cases import barriers, linears, losses, maps, norms, residuals, ropes, writes  # noqa: F401
from patterns.cases.base import CASES, Case

__all__ = ["CASES", "Case"]
