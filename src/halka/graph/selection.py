"""Layer selectors: names, globs, types and modules."""

import difflib
import glob
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from torch import nn

from halka.errors import RecipeError

Selector = str | type | nn.Module


def selector_strings(model: nn.Module, given: Selector | Iterable[Selector] | None) -> list[str] | None:
    """Selectors as a recipe holds them: a type by its class name, a module by its path."""
    if given is None:
        return None
    paths = {module: name for name, module in model.named_modules()}
    strings = []
    for selector in [given] if isinstance(given, Selector) or not isinstance(given, Iterable) else given:
        if isinstance(selector, str | type):
            strings.append(selector if isinstance(selector, str) else selector.__name__)
        elif isinstance(selector, nn.Module) and selector in paths:
            strings.append(glob.escape(paths[selector]) or "*")
        else:
            what = "a module of another model" if isinstance(selector, nn.Module) else repr(selector)
            raise RecipeError(
                f"A layer selector is a name, a glob, a type or one of the model's modules, not {what}."
            )
    return strings


def matching(
    selectors: Sequence[str], layers: Collection[str], views: Sequence[nn.Module], what: str
) -> set[str]:
    """Those of `layers` that a selector matches, by their own path or class, or a parent's.

    `views` are versions of one model, each of which may know a path by another class. A name or glob
    that matches no module is a mistake; a type that the model happens not to have is not.
    """
    classes: dict[str, set[str]] = defaultdict(set)
    aliases: dict[str, set[str]] = defaultdict(set)
    for view in views:
        first: dict[nn.Module, str] = {}
        for name, module in view.named_modules(remove_duplicate=False):
            kinds = (*type(module).__mro__, *getattr(module, "original_class", object).__mro__)
            classes[name] |= {kind.__name__ for kind in kinds}
            aliases[first.setdefault(module, name)].add(name)
    matched = set()
    for selector in selectors:
        found = {name for name, kinds in classes.items() if selector in kinds or fnmatchcase(name, selector)}
        if not found and not (hasattr(nn, selector) or selector == "Conv1D"):
            close = difflib.get_close_matches(selector, [*classes, *set().union(*classes.values())])
            hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
            raise RecipeError(f"'{selector}' in {what} matches no layer of the model.{hint}")
        matched |= found
    return {layer for layer in layers if any(matched.intersection(_lineage(a)) for a in aliases[layer])}


def is_numbered(selector: str) -> bool:
    """Whether it tells the items of a list apart by their positions."""
    return bool(re.search(r"(^|[.*[])\d", selector))


def _lineage(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(len(parts) + 1)]
