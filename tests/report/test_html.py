import json
import math
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import matplotlib
import pytest
from browser import chromium

from halka.errors import HalkaError
from halka.measure.changes import ChangedSample
from halka.measure.details import Details, Histogram, LayerDetails
from halka.measure.results import CandidateSummary, Estimate, Latency, SearchSummary
from halka.report import Report
from halka.report.html import render_html, write_html
from halka.report.pareto import pareto_plots
from halka.spec import Budget
from halka.tasks.display import Answer
from halka.tasks.metrics import Quality

OLD = Path(__file__).parents[1] / "fixtures" / "report-v1.json"
HOSTILE = (
    "</svg></style></title></pre><script>document.write('x')</script><img src=probe.png> \"'& $x^$ {{ 7*7 }}"
)


def latency(ms):
    return Latency(median_ms=ms, low_ms=ms, high_ms=ms)


def quality(score, reference=91.0, name="accuracy"):
    return Quality(800, {name: score}, {name: reference}, {"top1": 97.0})


def candidate(name, size, speedup, drop, misses=(), score="accuracy"):
    measured = drop is not None
    return CandidateSummary(
        name=name,
        summary=f"summary of {name}",
        bytes=size,
        latency=latency(60 / speedup),
        original_latency=latency(60),  # the machine was busier than at the end
        predicted_bytes=size,
        predicted_speedup=speedup,
        predicted_error=0.1,
        quality=quality(91 - drop, name=score) if measured else None,
        drop=Estimate(name=score, value=drop, interval=(drop - 0.5, drop + 0.75)) if measured else None,
        agreement=Estimate(name="top1", value=99 - 2 * drop) if measured else None,
        misses=list(misses),
    )


def searched(rungs, met=True, **budget):
    report = Report.load(OLD)
    report.original.latency, report.original.bytes, report.quality = latency(40), 200_000_000, quality(90.5)
    report.search = SearchSummary(
        budget=Budget(**budget),
        rungs=rungs,
        chosen=0,
        met=met,
        ended="time",
        seconds={"building": 200, "evaluating": 31},
        statements=["The data cannot prove so small a drop."],
    )
    return report


def hostile():
    """Each text that a model, its data or a search supplies is hostile, and marked with its place."""
    places = []

    def text(place):
        places.append(f"{place}:{HOSTILE}")
        return places[-1]

    report = searched([candidate(text("rung"), 10**7, 2, 3.0, [text("miss")])], met=False, max_drop=1)
    report.model, report.notes, report.machine.cpu = text("model"), [text("note")], text("cpu")
    report.left_in_float, report.frozen = {text("float"): text("why")}, {text("frozen"): text("because")}
    report.search.statements, report.search.seconds = [text("statement")], {text("spent"): 1}
    report.layers[0] = replace(report.layers[0], name=text("layer"), kind=text("kind"))
    histogram = Histogram(low=-3, high=3, counts=[1, 0, 500, 20], clip=(-2, 2), clipped=0.01)
    layer = LayerDetails(error=0.1, weights=histogram, inputs=histogram, original_name=text("was"))
    answer = Answer(name=text("class"), probability=0.6)
    sample = ChangedSample(
        number=1, text=text("text"), label=text("label"), original=answer, compressed=answer
    )
    report.details = Details(
        layers={report.layers[0].name: layer},
        removed=[text("removed")],
        changed=[sample],
        usage=text("usage"),
    )
    return report, places


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_in_chromium_hostile_names_are_text_and_the_page_asks_for_nothing(tmp_path):
    report, places = hostile()
    write_html(report, tmp_path / "report.html")
    done = chromium((tmp_path / "report.html").as_uri(), tmp_path / "profile")
    page = Page(done.stdout)
    assert [place for place in places if place not in page.text] == []
    names = [tag for tag, _ in page.tags]
    assert names.count("svg") == 4 and names.count("style") == 1 and not {"script", "img"} & set(names)
    # The page's policy forbids every request, and Chromium logs each that it blocks, as it does bad SVG.
    assert "default-src 'none'" in done.stdout and "CONSOLE" not in done.stderr
    links = [value for _, each in page.tags for key, value in each.items() if key.endswith(("src", "href"))]
    assert all(link.startswith(("#", "data:")) for link in links)
    ids = [each["id"] for _, each in page.tags if "id" in each]
    assert len(ids) == len(set(ids))
    assert set(re.findall(r'(?:href="|url\()#([^")]+)', done.stdout)) <= set(ids)


def test_chromium_would_tell_of_a_request(tmp_path):
    page = tmp_path / "report.html"
    page.write_text(render_html(Report.load(OLD)).replace("<body>", "<body><img src=probe.png>"), "utf-8")
    assert "CONSOLE" in chromium(page.as_uri(), tmp_path / "profile").stderr


def test_the_page_is_rebuilt_from_report_json_whatever_the_users_matplotlib_settings(tmp_path):
    report, _ = hostile()
    report.save(tmp_path / "report.json")
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        again = render_html(Report.load(tmp_path))
        assert matplotlib.rcParams["font.size"] == 30
    assert again == render_html(report)


def test_a_thumbnail_in_report_json_cannot_be_an_address(tmp_path):
    data = json.loads(hostile()[0].to_json())
    data["details"]["changed"][0]["image"] = "probe.png"
    (tmp_path / "report.json").write_text(json.dumps(data))
    with pytest.raises(HalkaError, match="image"):
        Report.load(tmp_path)


def test_an_old_report_has_a_page_with_two_points():
    report = Report.load(OLD)
    text = Page(render_html(report)).text
    assert all(layer.name in text for layer in report.layers if "Norm" not in layer.kind)
    assert "InferenceSession" in text and "budget" not in text
    assert [point.label for point in pareto_plots(report)[0].points] == ["original", "compressed"]
    report.quality = None
    assert [plot.title for plot in pareto_plots(report)] == ["Size against latency"]
    assert "not measured" in Page(render_html(report)).text


def test_the_pareto_front_has_each_candidate_its_interval_and_the_budgets_limits():
    rungs = [
        candidate("a", 5 * 10**7, 4, 0.5),
        candidate("b", 3 * 10**7, 8, 4.0, ["too bad"]),
        candidate("c", 10**8, 2, None),
    ]
    speed, size = pareto_plots(searched(rungs, max_drop=1, speedup=2.5, max_size="60MB"))
    assert [(point.x, point.y, point.interval, point.kind, point.chosen) for point in speed.points] == [
        (40, 91, None, "original", False),
        (10, 90.5, (89.75, 91), "within", True),
        (5, 87, (86.25, 87.5), "outside", False),
        (20, None, None, "within", False),
    ]
    assert [point.x for point in size.points] == [200, 50, 30, 100]
    assert (speed.x.limit, size.x.limit, speed.y.limit) == (16, 60, 90)


def test_a_drop_in_perplexity_is_a_rise_in_percent_and_an_infinite_one_is_not_drawn():
    rungs = [
        candidate(name, 10**7, 2, drop, score="perplexity") for name, drop in (("a", 10), ("b", math.inf))
    ]
    report = searched(rungs, max_drop=20, min_agreement=75)
    report.quality = quality(33, 30, "perplexity")
    score, _, agreement, _ = pareto_plots(report)
    assert [point.y for point in score.points] == [30, pytest.approx(33), None]
    assert (score.y.limit, agreement.y.limit, agreement.points[1].y) == (36, 75, 79)
    assert "+10.00%" in Page(render_html(report)).text


@pytest.mark.parametrize("met", [True, False])
def test_the_verdict_and_the_statements_come_before_the_figures(met):
    report = searched([candidate("a", 10**7, 2, 0.5, [] if met else ["It loses too much."])], met, max_drop=0)
    top = Page(render_html(report)).text.partition("Before and after")[0]
    assert ("was not met" in top) == ("It loses too much." in top) == (not met)
    assert "a loss of at most 0 points" in top and "cannot prove so small a drop" in top
