"""Meeting a budget: sensitivities and costs, the search space, and the strategy that goes through it."""

from halka.search.fallback import hold_floor
from halka.search.layer_problem import draw_for
from halka.search.run import out_of_time, search

__all__ = ["draw_for", "hold_floor", "out_of_time", "search"]
