"""Finding the blocks between which tokens can merge, and having them do so."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halka.errors import ModelError, RecipeError
from halka.graph import call, same_outputs
from halka.graph.calls import Inputs
from halka.layers import Edit
from halka.layers.edits import Bypassed
from halka.layers.merging import WHOLE, MergingForward, WatchedAttention
from halka.pruning.editing import failure_with
from halka.pruning.state import Run, known
from halka.spec import MergeStep

_NEEDS = (
    "Merging tokens needs a list of transformer blocks that each call scaled_dot_product_attention once, and "
    "that know a token's position only from its embedding"
)


class Encoder(NamedTuple):
    """Blocks in the order in which they run. `restore` says that more than their first token is read."""

    blocks: list[str]
    restore: bool

    def merging(self, keep: Mapping[str, int]) -> Edit:
        """`keep` has the hundredths of the tokens that are left after some of the blocks."""
        shares = [keep.get(block) for block in self.blocks]
        return {"merged": {"blocks": self.blocks, "keep": shares, "restore": self.restore}}


def find_encoder(model: nn.Module, example: Inputs) -> Encoder:
    """The largest, of a plain model. Raises ModelError."""
    if any(isinstance(module.forward, MergingForward) for module in model.modules()):
        raise ModelError("The model merges tokens already.")
    reason, expected = "the model has none", call(model, example)
    for blocks in sorted(_stacks(model, example), key=lambda paths: -_parameters(model, paths)):
        encoder = Encoder(blocks, not _reads_one_token(model, blocks[-1], example, expected))
        # Keeping every token only reorders them, which blocks without a sense of order do not notice.
        reordered, halved = (encoder.merging(dict.fromkeys(blocks[:-1], x)) for x in (WHOLE, WHOLE // 2))
        found = failure_with(model, reordered, example, expected, values=True)
        found = found or failure_with(model, halved, example, expected)
        if found is None:
            return encoder
        reason = f"with its tokens in another order, the model {found}"
    raise ModelError(f"{_NEEDS}, but {reason}.")


def has_blocks(model: nn.Module, example: Inputs) -> bool:
    return bool(_stacks(model, example))


def merge_tokens(run: Run, step: MergeStep) -> None:
    encoder = find_encoder(run.model, run.calls()[0])
    inner = encoder.blocks[:-1]
    if isinstance(step.keep, dict):
        shares = {known(name, inner, "keep", run.manifest): share for name, share in step.keep.items()}
    else:
        shares = {name: 1 - (1 - step.keep) * number / len(inner) for number, name in enumerate(inner, 1)}
    keep = {name: max(1, round(WHOLE * shares[name])) for name in inner if name in shares}
    if list(keep.values()) != sorted(keep.values(), reverse=True):
        raise RecipeError(
            "keep is a share of the input's tokens, so it cannot grow from one block to the next."
        )
    run.apply([encoder.merging(keep)], None)


def _parameters(model: nn.Module, paths: list[str]) -> int:
    return sum(x.numel() for path in paths for x in model.get_submodule(path).parameters())


def _stacks(model: nn.Module, example: Inputs) -> list[list[str]]:
    """The lists whose items each run once, and attend once among their [batch, tokens, width]."""
    lists = [
        [f"{path}.{name}".lstrip(".") for name, x in module.named_children() if not isinstance(x, Bypassed)]
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList | nn.Sequential)
    ]
    stacks = [paths for paths in lists if len(paths) > 1]
    attention, starts, fits = WatchedAttention(), dict[str, int](), defaultdict(list)

    def before(path: str, *_: Any) -> None:
        starts[path] = len(attention.calls)

    def after(path: str, module: nn.Module, args: Any, output: Any) -> None:
        x, calls = _first(output), attention.calls[starts[path] :]
        once = isinstance(x, Tensor) and x.ndim == 3 and len(calls) == 1 and not calls[0].get("is_causal")
        fits[path].append(once and all(calls[0][name].shape[::2] == x.shape[:2] for name in ("query", "key")))

    with ExitStack() as stack, attention:
        for path in (path for paths in stacks for path in paths):
            stack.enter_context(model.get_submodule(path).register_forward_pre_hook(partial(before, path)))
            stack.enter_context(model.get_submodule(path).register_forward_hook(partial(after, path)))
        call(model, example)
    return [paths for paths in stacks if all(fits[path] == [True] for path in paths)]


def _first(output: Any) -> Any:
    return output[0] if type(output) in (tuple, list) and output else output


def _reads_one_token(model: nn.Module, last: str, example: Inputs, expected: Any) -> bool:
    def scrambled(module: nn.Module, args: Any, output: Any) -> None:
        others = _first(output)[:, 1:]
        others.copy_(-others.flip(2))

    with torch.no_grad(), model.get_submodule(last).register_forward_hook(scrambled):
        return same_outputs(call(model, example), expected)
