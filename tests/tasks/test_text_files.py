"""Tables and text as people save them."""

import csv
import gzip
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from halka.data.cells import number
from halka.data.labels import Classes, with_indices
from halka.data.options import MAX_TEXT_BYTES
from halka.data.texts import read_corpus, read_texts
from halka.errors import DataError
from halka.tasks import ReadOptions

CLASSES = Classes(["NEGATIVE", "POSITIVE"])
ROWS = [("a good, fun café", 1), ('the "plot" is dull', 0), ("not a bad film", 1)]
CSV = 'text,label\n"a good, fun café",1\n"the ""plot"" is dull",0\nnot a bad film,1\n'
BODY = CSV.split("\n", 1)[1]
TSV = "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS)
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)


def read(path, classes=CLASSES, **options):
    samples, labels = with_indices(read_texts(path, ReadOptions(**options), classes), classes)
    labels = labels or [None] * len(samples.inputs)
    return [(*texts, label) for texts, label in zip(samples.inputs, labels, strict=True)]


FORMS = {
    "clean.csv": CSV,
    "UPPER.CSV": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "utf16.csv": CSV.encode("utf-16"),
    "packed.csv.gz": gzip.compress(CSV.encode(), mtime=0),
    "semicolons.csv": TSV.replace("\t", ";"),
    "excel-hint.csv": "sep=;\n" + TSV.replace("\t", ";"),
    "title.csv": "Review,\nExported,2024-01-01\n\n" + CSV,
    "blank-rows.csv": CSV.replace("\n", "\n,\n\n"),
    "header-case.csv": " TEXT , Label\n" + BODY,
    "no-header.csv": BODY,
    "unknown-names.csv": "Survey\nopinion,verdict\n" + BODY,
    "two-headers.csv": "Input,Output\n" + CSV,
    "repeated-header.csv": CSV.replace("not a", "text,label\nnot a"),
    "total.csv": CSV + "Total,2\n",
    "trailing-commas.csv": CSV.replace("\n", ",,\n"),
    "index.csv": "".join(f"{i - 1 if i else ''},{line}\n" for i, line in enumerate(CSV.splitlines())),
    "names.csv": CSV.replace(",1", ",Positive").replace(",0", ",negative"),
    "floats.csv": CSV.replace(",1", ",1.0"),
    "truth.csv": CSV.replace(",1", ",TRUE").replace(",0", ",FALSE"),
    "unquoted.tsv": TSV,
    "spreadsheet.txt": TSV.encode("utf-16"),
    "lines.jsonl": JSONL,
    "lines.json": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "array.jsonl": json.dumps(RECORDS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "columns.json": json.dumps({"Text": [text for text, _ in ROWS], "label": [1, 0, 1]}),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_reads_like_the_clean_file(write, name):
    assert read(write(name, FORMS[name])) == ROWS


@pytest.mark.parametrize("saved", ["cp1250", "utf-8-sig", "utf-16"])
def test_a_named_encoding_is_for_files_without_a_mark(write, saved):
    assert read(write("a.csv", "text;label\nfabuła, nudna;0\n", saved), encoding="cp1250") == [
        ("fabuła, nudna", 0)
    ]
    with pytest.raises(DataError, match="no encoding"):
        ReadOptions(encoding="polish")


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == ROWS


def test_a_tsv_row_may_begin_with_a_quotation_mark(write):
    path = write("a.tsv", 'text\tlabel\n"fun" it is not\t0\n"so good\t1\n')
    assert read(path) == [('"fun" it is not', 0), ('"so good', 1)]


@pytest.mark.parametrize(("name", "header"), [("a.txt", ""), ("a.csv", "text\n")])
def test_a_single_column_keeps_its_commas(write, name, header):
    assert read(write(name, f"{header}good,fun\n\ndull\n")) == [("good,fun", None), ("dull", None)]


def test_a_label_that_is_also_a_column_name_makes_no_header(write):
    path = write("a.csv", "a good film,review\nwhat is the plot,question\nit was dull,review\n")
    assert [label for _, label in read(path, Classes(["review", "question"]))] == [0, 1, 0]


def test_pairs_by_name_and_by_flag(write):
    assert read(write("a.csv", "hypothesis,premise,label\nb,a,1\n")) == [("a", "b", 1)]
    path = write("b.csv", "left,right,gold\nthe first one,the second one,0\n")
    assert read(path, text_column="RIGHT", pair_column="1", label_column="gold") == [
        ("the second one", "the first one", 0)
    ]


def test_unlabelled_rows(write):
    assert read(write("a.csv", "text,label\na,-1\nb,\n")) == [("a", None), ("b", None)]
    assert read(write("b.csv", "text,label\na,0\nb,-1\nc,1\n")) == [("a", 0), ("c", 1)]


@pytest.mark.parametrize("options", [{"labelled": False}, {"label_column": "none"}])
def test_labels_are_not_checked_when_they_are_not_wanted(write, options):
    assert read(write("a.csv", "text,label\na,seven\n"), **options) == [("a", None)]


def test_a_name_that_is_a_number_means_the_name(write):
    assert read(write("a.csv", "text,label\na,1\nb,3\n"), Classes(["1", "2", "3"])) == [("a", 0), ("b", 2)]


def test_a_column_chosen_by_its_content_is_noted(write):
    notes = read_texts(write("a.csv", "text,verified\n" + BODY), ReadOptions(), CLASSES).notes
    assert notes == ["Took the label from column 'verified'; --label-column chooses another."]


REFUSED = {
    "two-texts.csv": (
        "pro,con\nit is good,it is long\nit is fun,it is dull\n",
        "'pro', 'con'.*--text-column",
    ),
    "two-labels.csv": ("text,class,target\na,0,1\n", "'class', 'target'.*--label-column"),
    "same-name.csv": ("text,text\na,b\n", "--text-column 1"),
    "no-text.csv": ("a,b\n1,2\n", "no text.*--text-column"),
    "unknown-label.csv": ("text,label\na,1\nb,neutral\n", "line 3.*'neutral'.*'NEGATIVE'"),
    "from-one.csv": ("text,label\na,1\nb,2\n", "line 3.*'2'.*0 to 1"),
    "signs.csv": ("text,label\na,1\nb,-1\n", "-1 and 1"),
    "ragged.csv": ("text,label\na,1\ngood, fun,1\n", "line 3: 3 cells"),
    "open-quote.csv": ('text,label\na,1\n"b,0\nc,1\n', "line 3.*quoted"),
    "header-only.csv": ("text,label\n", "no rows"),
    "empty.jsonl": ("", "no rows"),
    "broken.jsonl": (JSONL + '{"text": \n', "line 4: not valid JSON"),
    "nested.jsonl": ('{"text": {"en": "a"}}', "expected text"),
    "cyrillic.csv": ("text\nхороший фильм\n".encode("cp1251"), "line 2.*UTF-8.*--encoding"),
    "windows.csv": (CSV.encode("cp1252"), "line 2.*--encoding"),
    "utf16-without-mark.csv": ("text\ngood\n".encode("utf-16-le"), "line 1: a NUL byte.*--encoding"),
    "nul-padded.csv": (CSV.replace("film", "film\0\0"), "line 4: a NUL byte.*--encoding"),
    "binary.txt": (bytes(range(256)), "--encoding"),
    "surrogate.jsonl": (JSONL + '{"text": "good film \\ud83d", "label": 1}', "line 4.*lone surrogate"),
    "broken.parquet": ("text\n", "not a readable Parquet"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_cause(write, name):
    content, message = REFUSED[name]
    with pytest.raises(DataError, match=message):
        read(write(name, content))


def test_a_column_that_is_not_there(write):
    with pytest.raises(DataError, match=r"no column 'body' \(--text-column\). It has 'text', 'label'"):
        read(write("a.csv", CSV), text_column="body")


def test_limits(write):
    path = write("a.csv", CSV)
    with path.open("r+b") as file:
        file.truncate(MAX_TEXT_BYTES + 1)  # sparse
    with pytest.raises(DataError, match="larger than 1 GB"):
        read(path)
    with pytest.raises(DataError, match="at most 100,000"):
        ReadOptions(samples=100_001)
    with pytest.raises(DataError, match="--batch-size must be at least 1"):
        ReadOptions(batch_size=0)


def test_sampling_is_even_and_seeded(write):
    path = write("a.csv", "text,label\n" + "".join(f"row {i},{i // 500}\n" for i in range(1000)))
    rows = read(path, samples=10)
    assert [int(text.split()[1]) // 100 for text, _ in rows] == list(range(10))
    assert rows == read(path, samples=10) != read(path, samples=10, seed=1)


def test_a_large_file_is_not_held_in_memory(write):
    path = write("a.csv", "text,label\n" + f"{'word ' * 800},1\n" * 5000)
    tracemalloc.start()
    try:
        assert len(read(path, samples=10)) == 10
        assert sum(map(len, read_corpus(path, ReadOptions(), 100_000).inputs)) < 150_000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()


def test_a_folder_of_documents(write, tmp_path):
    write("negative/1.txt", "so dull\nand long\n")
    write("positive/1.TXT", "fun", "utf-16")
    assert read(tmp_path) == [("so dull\nand long", 0), ("fun", 1)]
    write("train.tsv", TSV)
    with pytest.raises(DataError, match=r"folder of tables.*train\.tsv"):
        read(tmp_path)


def test_running_text(write):
    def corpus(path):
        return "".join(read_corpus(path, ReadOptions(), 10**6).inputs)

    assert corpus(write("a.txt", " one\r\n\r\n two, 2\r\n", "utf-16")) == " one\n\n two, 2\n"
    chat = {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes?"}]}
    assert corpus(write("a.jsonl", 2 * (json.dumps(chat) + "\n"))) == 2 * "hi\nyes?\n\n"


@pytest.mark.parametrize(
    "spelled", ["-1200.5", "−1200,5", "-1,200.5", "-1.200,5", "-1\xa0200,5", "-1.2005E3"]
)
def test_numbers(spelled):
    assert number(spelled) == -1200.5


def test_a_text_file_may_have_a_line_longer_than_the_csv_module_takes(write):
    csv.field_size_limit(131_072)  # as in a new process
    line = "good " * 30_000 + "film"
    assert read(write("long.txt", f"{line}\na dull plot\n")) == [(line, None), ("a dull plot", None)]


ASKED, ANSWER = CHAT = [{"role": "user", "content": "it's hot"}, {"role": "assistant", "content": "yes"}]


def as_csv(cell):
    return 'messages\n"{}"\n'.format(cell.replace('"', '""'))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", CHAT),
        ("a.json", [CHAT]),
        ("a.json", [[{**ASKED, "role": "Human "}, {**ANSWER, "role": "Assistant"}]]),
        ("a.json", {"id": 1, "chat": CHAT}),
        ("a.json", {"id": 1, "prompt": [ASKED], "completion": [ANSWER]}),
        ("a.json", {"prompt": "it's hot", "chosen": CHAT, "rejected": [ASKED]}),
        ("a.json", {"prompt": "it's hot", "chosen": [ANSWER], "rejected": [ASKED]}),
        ("a.json", {"prompt": [ASKED], "completion": [ANSWER]}),
        ("a.csv", as_csv(json.dumps(CHAT, indent=1))),
        ("a.csv", as_csv(str(CHAT))),
        ("a.csv", as_csv(f"[{ASKED}\n {ANSWER}]")),
    ],
)
def test_a_chat_reaches_the_template_whole(write, name, content):
    path = write(name, content if name == "a.csv" else json.dumps(content))
    assert read_corpus(path, ReadOptions(), 10**6, lambda *chat: str(chat)).inputs == [str((CHAT, None))]


def test_a_chat_gets_its_rows_system_message_and_tools(write):
    path = write("a.json", json.dumps({"messages": CHAT, "system": "Be brief.", "tools": '[{"name": "f"}]'}))
    wanted = [{"role": "system", "content": "Be brief."}, *CHAT], [{"name": "f"}]
    assert read_corpus(path, ReadOptions(), 10**6, lambda *chat: str(chat)).inputs == [str(wanted)]
