"""The figures that the README repeats, and its picture."""

from pathlib import Path

from language_cases import TEXTS
from search_cases import MAX_DROP, SEARCHES

from pages import kernels, language, micro, phones, search
from pages.markdown import save_svg, span_text

_PAGE = "docs/benchmarks.md"
_COLOURS = {"halka": "#0b6e99", "the faster of ONNX Runtime's quantizer and NNCF": "#a9b4bd"}


def render() -> str:
    lines = {
        f"[Under a budget]({_PAGE}#under-a-budget)": _search(),
        f"[Language models]({_PAGE}#language-models)": _language(),
        f"[Microcontrollers]({_PAGE}#microcontrollers)": _micro(),
        f"[ExecuTorch]({_PAGE}#executorch)": _phones(),
        f"[Inside PyTorch]({_PAGE}#kernels)": _kernels(),
    }
    return "\n".join(f"- **{title}.** {text}" for title, text in lines.items())


def _search() -> str:
    entries = search.in_order(search.BENCHMARK.read())
    speeds = [search.lead(entry["methods"]) for entry in entries.values()]
    missed = [SEARCHES[name].source.title for name, entry in entries.items() if not entry["search"]["met"]]
    minutes = span_text((entry["seconds"] / 60 for entry in entries.values()), ".0f")
    cpus = " and ".join(dict.fromkeys(entry["machine"]["isa"].upper() for entry in entries.values()))
    text = (
        f"The files in the picture run {span_text(speeds, '.2f')} times as fast as the peer's, on {cpus}; "
        f"the lead depends on the CPU. They take {minutes} minutes to find, far longer than the peers need."
    )
    return f"{text} The budget was missed for {' and '.join(missed)}." if missed else text


def _language() -> str:
    cases = language.BENCHMARK.read()["135M"]["cases"]
    (plain, slow), (faster, speed) = (
        (
            span_text((100 * language.kl_share(found, kind) for kind in TEXTS), ".0f"),
            language.speed_share(found),
        )
        for found in (cases["91.7MB"], cases["91.7MB-fast"])
    )
    return (
        f"At the same size, and with no data, SmolLM2-135M's GGUF file has {plain}% of the KL divergence of "
        f"`llama-quantize`'s on Wikipedia, chats and code, and generates at {slow:.2f} of its speed. "
        f"With `--speedup` it has {faster}%, at {speed:.2f}."
    )


def _micro() -> str:
    pairs = [(micro.means(x["search"]), micro.means(x["peer"])) for x in micro.BENCHMARK.read().values()]
    flash, arena, multiplications = (
        span_text((100 * ours[key] / theirs[key] for ours, theirs in pairs), ".0f") for key in micro.SHARES
    )
    lost = max(ours["float"] - ours["accuracy"] for ours, _ in pairs)
    return (
        f"MLPerf Tiny's DS-CNN and ResNet-8 take {flash}% of the flash of LiteRT's own int8, {arena}% of its "
        f"arena and {multiplications}% of its multiplications, and lose at most {lost:.2f} points."
    )


def _phones() -> str:
    texts, images = (phones.BENCHMARK.read()[name]["methods"] for name in ("distilbert", "resnet18"))
    unseen = texts["halka"]["unseen"]
    return (
        f"Beside its own quantizer, on x86: DistilBERT runs {phones.lead(texts):.1f} times as fast, for "
        f"{unseen['fp32_quality'] - unseen['quality']:.1f} points on unseen data. ResNet-18 has "
        "the same int8 convolutions in both files, and halka's agrees with the original on "
        f"{images['halka']['agreement']:.1f}% of images against {images['peer']['agreement']:.1f}%."
    )


def _kernels() -> str:
    race, (ours, _, exact) = kernels.model_race(kernels.BENCHMARK.read(), *kernels.SPARSE_TEXT)
    return (
        f"DistilBERT with 80% zeros in int8 runs {race.speed:.2f} times as fast as {race.peer}, for "
        f"{exact - ours:.1f} points of accuracy."
    )


def _label(name: str, entry: dict) -> str:
    unseen, case = entry["methods"]["halka"]["unseen"], SEARCHES[name]
    kept = f"{unseen['agreement']:.1f}% of answers the same"
    if "quality" in unseen:
        kept = f"{unseen['fp32_quality'] - unseen['quality']:.1f} points lost"
    limit = f", within {case.size} MB" if case.size else ""
    return f"{case.source.title}{limit}\n{kept}" + ("" if entry["search"]["met"] else "; over budget")


def draw(path: Path) -> None:
    """Each search's speed and size beside its peer's."""
    from matplotlib.figure import Figure  # slow to import, and the text does without it

    entries, figure = search.in_order(search.BENCHMARK.read()), Figure((9, 3.5), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (key, title) in zip(panels, {"ms": "faster", "bytes": "smaller"}.items(), strict=True):
        for offset, (label, colour) in zip((-0.2, 0.2), _COLOURS.items(), strict=True):
            gains = [
                methods["fp32"][key]
                / methods["halka" if label == "halka" else search.fastest_peer(methods)][key]
                for methods in (entry["methods"] for entry in entries.values())
            ]
            bars = axes.barh([at + offset for at in range(len(gains))], gains, 0.4, color=colour, label=label)
            axes.bar_label(bars, fmt="%.1f×", padding=2, fontsize=8)
        axes.set(title=f"times {title} than fp32", xticks=[])
        axes.margins(x=0.1)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(entries)), [_label(*each) for each in entries.items()], fontsize=8)
    panels[0].invert_yaxis()
    handles, (ours, theirs) = panels[0].get_legend_handles_labels()
    labels = f"{ours} --max-drop {MAX_DROP}", theirs
    figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)
    save_svg(figure, path)
