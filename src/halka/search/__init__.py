"""Meeting a budget: what each choice costs, a ladder of candidates, and the walk up it."""

from halka.search.fallback import hold_floor
from halka.search.run import draw_for, search

__all__ = ["draw_for", "hold_floor", "search"]
