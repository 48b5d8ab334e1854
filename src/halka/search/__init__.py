"""Meeting a budget: what each choice costs, the search space, and the strategy that goes through it."""

from halka.search.fallback import hold_floor
from halka.search.run import draw_for, search

__all__ = ["draw_for", "hold_floor", "search"]
