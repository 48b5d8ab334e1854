"""Making a profile: timing, on this device, the layers that a search elsewhere will ask about."""

from collections.abc import Iterator, Sequence

from torch import nn

from halka.backends.backend import Backend
from halka.backends.timing import EMPTY_CALL, Product
from halka.calibration import Batch
from halka.layers import make_plain, role_of, working_copy
from halka.measure.machine import this_machine, timings_here
from halka.measure.profile import FORMAT, VERSION, Entry, Profile
from halka.measure.results import Device
from halka.measure.workload import workload
from halka.progress import track
from halka.search.costs import variants

_ROWS, _MATRICES = (1, 16, 128), ((32, 32), (256, 256), (768, 768), (768, 3072), (3072, 768))
_MAPS = ((16, 16), (64, 56), (128, 28), (256, 14), (512, 7))  # channels, and an image's side


def make_profile(runtime: Backend, threads: int, models: Sequence[tuple[nn.Module, Batch]]) -> Profile:
    """It has a spread of usual layers, and those of the float `models` at the widths that a search times."""
    timings = timings_here(runtime, threads)
    wanted = [
        EMPTY_CALL,
        *(x for role, layer in _usual() for x in variants(runtime.target, role, layer, False)),
    ]
    for model, batch in models:
        plain = make_plain(working_copy(model))
        for name, (product, _, _) in workload(plain, batch).items():
            role = role_of(plain.get_submodule(name))
            wanted += variants(runtime.target, role, product, True) if product else ()
    products = list({timings.as_run(each): each for each in reversed(wanted)}.values())[::-1]
    timings.forget()  # the cache may be from a busier hour
    timings.expect(products)
    entries = [Entry(**each._asdict(), ms=timings.entry(each)) for each in track(products, "Timing layers")]
    timings.save()
    device = Device(machine=this_machine(), runtime=runtime.label, threads=threads)
    return Profile(format=FORMAT, version=VERSION, target=runtime.target.name, device=device, entries=entries)


def _usual() -> Iterator[tuple[str, Product]]:
    def conv(inputs: int, outputs: int, side: int, kernel: int, stride: int = 1, groups: int = 1) -> Product:
        return Product(
            "float", inputs, outputs, (1, side, side), (kernel,) * 2, (stride,) * 2, (1, 1), groups
        )

    yield "embedding", Product("gather", 1, 768, (128,))
    yield from (("linear", Product("float", *sizes, (rows,))) for rows in _ROWS for sizes in _MATRICES)
    yield "conv", conv(3, 32, 224, 3, stride=2)
    for channels, side in _MAPS:
        yield from (("conv", conv(channels, channels, side, kernel)) for kernel in (1, 3))
        yield "depthwise", conv(channels, channels, side, 3, groups=channels)
