"""Labels and texts that look like markup, commands or formulas, wherever they are shown."""

import csv
import html
import io
import re
from itertools import pairwise

import matplotlib
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import bertsmith
from bertsmith.cli import main
from bertsmith.inference.writers import as_text
from bertsmith.report.curves import curves_plot
from bertsmith.report.summary import print_summary
from bertsmith.report.terminal import one_line, printable
from bertsmith.results import EvaluateResult
from tests import tiny
from tests.report.reading import plot_texts

ODD = {
    "animal": "=1+1 <script>x</script> {{ 7 * 7 }} [/bold] :smile: $\\bad{$",
    "colour": "`a`` ![b](c) \x1b[2J\x07\x9b\u202e\n---\n# d: [e",
    "fruit": "退款 بطاقة *f*",
}
TAIL = " <img src=x> \x1b]0;title\x07"
COMMANDS = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]"


@pytest.fixture(scope="module")
def odd(encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    rows = [(text + TAIL, ODD[label]) for text, label in tiny.rows(90)]
    shifted = [(text, label) for (text, _), (_, label) in pairwise(rows)]  # mistakes of each kind
    data, wrong = tiny.write_table(folder / "a.csv", rows), tiny.write_table(folder / "*<b>\x1b.csv", shifted)
    options = {"task": "classification", "eval": [wrong, data], "report_examples": True, "lr": 1e-4}
    bertsmith.finetune(data, out=folder / "out", model=encoder, steps=2, **options)
    return folder / "out", data


def test_in_the_page(odd):
    page = (odd[0] / "report.html").read_text(encoding="utf-8")
    assert not re.search(f"<script|<img|<b>|{COMMANDS}", page)
    assert all(printable(each) in html.unescape(page) for each in (*ODD.values(), TAIL))
    assert set(re.findall(r'(?:href="|src="|url\()(.)', page)) == {"#"}


def test_in_a_plot_whatever_the_users_settings():
    name = "$x^2$ $\\bad{$ <b>"
    with matplotlib.rc_context({"text.usetex": True, "text.parse_math": True}):
        plot = curves_plot([{"step": 1, "loss": 1, f"loss/{name}": 1}], [], "")
    assert name in plot_texts(plot)[0]


def test_in_the_card(odd):
    card = ModelCard.load(odd[0] / "README.md")
    assert {each.dataset_name for each in card.data.eval_results} == {"eval 1", "eval 2"}
    spans = [
        span for block in MarkdownIt("js-default", {"html": True}).parse(card.text) for span in block.children or ()
    ]
    assert {span.type for span in spans} <= {"text", "code_inline", "softbreak"}
    assert {span.content for span in spans if span.type == "code_inline"} >= set(map(one_line, ODD.values()))
    assert not re.search(COMMANDS, card.content)


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("check {data} --model {model} --task classification", 0),
        ("predict {model} {data}", 0),
        ("evaluate {model} {table}", 2),
        ("evaluate {model} {data} --text \x1b[2J[/bold]", 2),
        ("evaluate {model} \x1b[2J[/bold].csv", 2),
        ("evaluate {model} {data} --\x1b[2J[/bold]", 2),
    ],
)
def test_in_the_terminal(odd, table, command, status, capsys):
    assert main([word.format(model=odd[0], data=odd[1], table=table) for word in command.split()]) == status
    shown = "".join(capsys.readouterr())
    assert "\\x1b[2J" in shown
    assert not re.search(COMMANDS, shown)


def test_in_a_table_of_scores(capsys):
    print_summary(EvaluateResult(examples=1, metrics={"f1": 1, "f1/[/bold] :smile:\n\x1b\ud800": 1}, backend="onnx"))
    assert "[/bold] :smile:\\n\\x1b\\ud800" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
def test_in_a_spreadsheet(odd, tmp_path, name, delimiter):
    answers = bertsmith.predict(*odd, out=tmp_path / name)
    assert {each.label for each in answers} == set(ODD.values())
    _, *rows = csv.reader(io.StringIO((tmp_path / name).read_text(encoding="utf-8")), delimiter=delimiter)
    assert [label for label, *_ in rows] == ["'" * (each.label == ODD["animal"]) + each.label for each in answers]


def test_what_counts_as_a_formula():
    formulas = ["=A1", "+A1", "-1+A1", "@SUM(A1)", "\t1", "\r1", "\n=A1", "  =A1", "\uff1dA1"]
    assert [as_text(cell) for cell in formulas] == [f"'{cell}" for cell in formulas]
    plain = ["-1", "+0.5", "-1.5e-07", "-2E5", "a=b", " a", ""]
    assert list(map(as_text, plain)) == plain
