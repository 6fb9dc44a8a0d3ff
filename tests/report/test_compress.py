import html
import math
import re
from dataclasses import replace

import pytest

from bertsmith.report.compression.page import compress_page
from bertsmith.report.summary import print_summary
from bertsmith.results import Candidate, FinetuneResult
from tests.report.compressions import cascade, compression, from_recipe, measurements, shape, student, training_log
from tests.report.reading import plot_texts, sections, table_rows

LAYERS, SPEED = "What is left of each layer", "Score against speed"


@pytest.fixture(scope="module")
def page():
    return compress_page(compression(), training_log())


@pytest.fixture
def printed(capsys):
    def lines(result):
        print_summary(result)
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return lines


def layer_section(*compressed, **changes):
    return sections(compress_page(compression(*compressed, candidates=(), **changes), []))[LAYERS]


def test_the_page_and_the_terminal_say_the_same(page, printed):
    rows, lines = table_rows(sections(page)["Before and after"]), printed(compression())
    assert rows[1:3] == ["accuracy, eval | 91.06% | 90.25% | -0.81 points", "size | 267.9 MB | 30.4 MB | 8.8x"]
    assert all(row.replace(" | ", " ") in lines for row in rows)
    assert lines[-8:] == [
        "Shipped: an encoder in int8.",
        "The encoder keeps 5 of 6 layers, 18 of 72 heads, 2,080 of 18,432 neurons.",
        "Compression trained for 1,200 steps in 12.6 min.",
        "Both give the same answer on 96.2% of the evaluation rows.",
        "",
        "7.3x as fast, accuracy from 91.06% to 90.25%, on rows that also chose the model.",
        "The drop in accuracy is between -0.4 and 2.1 points (95% interval).",
        "New rows may score lower: to measure that, give --test a labelled file.",
    ]
    assert all(line.removesuffix(".") in page for line in lines[-8:])


def test_the_candidates_lie_between_the_original_and_the_shipped_model(page):
    assert table_rows(sections(page)[SPEED])[1:] == [
        "original (teacher) | 112/s | 1.0x | 91.06%",
        "1 | round 1 | 235/s | 2.1x | 90.94% | 0 | accepted",
        "2 | round 2 | 437/s | 3.9x | 90.83% | 300 | accepted",
        "3 | round 3 | 1,075/s | 9.6x | 88.65% | 600 | refused",
        "4 | round 4 | 806/s | 7.2x | 90.37% | 1,200 | accepted",
        "5 | round 5 | 851/s | 7.6x | 90.14% | 1,200 | not judged",
        "shipped model | 818/s | 7.3x | 90.25%",
    ]
    legend = {"original (teacher)", "accepted", "refused", "not judged", "shipped model"}
    assert {*legend, *"12345", "rows a second, of the graph (log scale)", "accuracy", "90%"} <= plot_texts(page)[0]


def test_the_training_plot_names_its_terms_and_rounds(page):
    assert {"total", "soft", "hard", "hidden_mse", "round 1", "round 3", "teacher", "accuracy"} <= plot_texts(page)[1]


def test_each_layer_stands_beside_the_original(page):
    section = sections(page)[LAYERS]
    assert table_rows(section) == [
        "original | layer | heads | neurons",
        "0 | 0 | 7 of 12 | 1,024 of 3,072",
        "1 | 1 | 5 of 12 | 640 of 3,072",
        "2 | 2 | 0 of 12 | 320 of 3,072",
        "3 | removed | 0 of 12 | 0 of 3,072",
        "4 | 3 | 4 of 12 | 0 of 3,072",
        "5 | 4 | 2 of 12 | 96 of 3,072",
    ]
    assert re.findall(r"width: ([\d.]+)%", section)[:4] == ["100.0", "58.3", "100.0", "33.3"]
    assert "buy only size" not in page


def test_layers_taken_twice_out_of_order_and_emptied():
    section = layer_section(shape((1, 0, 3), (0, 0, 0)), original=shape((16,) * 24, (0,) * 24), layers=(23, 0, 23))
    rows = table_rows(section)[1:]
    assert (len(rows), section.count(">removed<")) == (25, 22)
    assert [row.removesuffix(" of 16 | 0 of 0") for row in (rows[0], *rows[-2:])] == [
        "0 | 1 | 0",
        "23 | 0 | 1",
        "23 | 2 | 3",
    ]


def test_a_students_layers_are_not_paired():
    section = layer_section(shape((4,), (1200,)), layers=None)
    assert table_rows(section) == ["layer | heads | neurons", "0 | 4 | 1,200"]
    assert "The encoder has 1 layer, 4 heads, 1,200 neurons; the original had 6 layers, 72 heads" in section


def test_a_recipe_shows_bits_density_sizes_and_cleaning(printed):
    found = sections(compress_page(from_recipe(), []))
    assert "1 | 0 | 12 of 12 | 3,072 of 3,072 | 2 | 40%" in table_rows(found[LAYERS])
    assert "Fewer bits and sparsity buy only size." in found[LAYERS]
    assert table_rows(found["Weights and vocabulary"])[1] == "weights file | 265.1 MB | 9.1 MB | 29.1x"
    assert table_rows(found["Cleaning"])[1:] == [
        "accuracy | 90.37% | 90.25% | -0.12 points",
        "f1 | 90.33% | 90.21% | -0.12 points",
    ]
    assert {
        "The vocabulary went from 30,522 tokens to 10,174 tokens (3.0x).",
        "The weights file went from 265.1 MB to 9.1 MB (29.1x).",
        "The accuracy is 90.37% before cleaning and 90.25% after.",
    } <= set(printed(from_recipe()))


def test_a_result_without_shapes_candidates_or_training(printed):
    result = compression(candidates=(), steps=0, layers=None, target_met=False)
    result = replace(result, original=None, compressed=None)
    page = compress_page(result, [])
    assert list(sections(page)) == [SPEED, "Before and after", LAYERS]
    assert "The target was not met." in page
    assert "The encoder has 5 layers, 18 heads, 2,080 neurons." in printed(result)


@pytest.mark.parametrize(("metric", "name"), [("f1", "agreement"), ("pearson", "correlation")])
def test_without_labels_the_original_is_the_measure(metric, name):
    page = compress_page(compression(drop_metric=metric, drop_interval=None, **measurements({}, {})), [])
    heading, original, *_, shipped = table_rows(sections(page)[SPEED])
    assert f"{name} with the original" in heading
    assert (original, shipped) == (
        "original (teacher) | 112/s | 1.0x | 100.00%",
        "shipped model | 818/s | 7.3x | 96.20%",
    )


@pytest.mark.filterwarnings("error")
def test_odd_figures_are_drawn_too():
    """A correlation is NaN where all values are equal, and a term may be zero or belong to one round alone."""
    candidates = (Candidate(name="flat", speedup=1, score=math.nan, steps=0, accepted=False),)
    log = [
        {"step": 1, "round": 1, "loss": 0.0, "loss/soft": 0.0},
        {"step": 2, "round": 2, "loss": math.inf, "loss/gram": math.nan, "agreement": 1.0},
    ]
    _, training = plot_texts(compress_page(compression(candidates=candidates), log))
    assert {"soft", "gram", "agreement"} <= training
    assert "teacher" not in training


def test_a_long_run_makes_a_small_page():
    assert len(compress_page(from_recipe(), training_log((3_000,), every=1))) < 100_000


def test_the_page_loads_nothing(page):
    assert set(re.findall(r'(?:href="|src="|url\()(.)', page)) == {"#"}
    assert not re.search("<script|<link|@import", page)


def test_names_stay_text(printed):
    name, metrics = "<script>$^^$ [bold] {{ 1 }}", {"accuracy": 0.9}
    result = compression(
        candidates=(Candidate(name=name, speedup=2, score=0.9, steps=0, accepted=None),),
        **measurements(metrics, metrics, metrics_by_file={name: metrics, "\x1b": metrics}),
    )
    page = compress_page(result, [{"step": 1, "round": 1, "loss": 1, f"loss/{name}": 1}])
    assert "<script>" not in page
    assert html.unescape(page).count(name) == 2  # as a candidate and a term; no file is named
    shown = "\n".join(printed(result))
    assert "[bold]" in shown
    assert "\\x1b" in shown


def test_in_a_build_each_part_counts_its_own_steps():
    tuning = FinetuneResult(
        metrics={"f1": 0.9}, steps=9000, best_step=9000, train_seconds=1, examples_per_second=1, tokens_per_second=1
    )
    log = [{"step": 9000, "loss": 1, "f1": 0.9}, {"step": 9010, "round": 1, "loss": 1}]
    found = sections(compress_page(compression(candidates=()), log, tuning=tuning))
    assert "10" in plot_texts(found["Training"])[0]
    assert {"8,000", "f1", "kept"} <= plot_texts(found["Fine-tuning"])[0]


def test_a_cascades_page_leads_with_texts_a_second_and_the_test_score(printed):
    page, lines = compress_page(cascade(), []), printed(cascade())
    assert next(iter(sections(page))) == SPEED
    assert table_rows(sections(page)[SPEED])[1:] == [
        "original (teacher) | 297/s | 1.0x | 93.30%",
        "TF-IDF baseline | 10,200/s | 34.3x | 90.20%",
        "1 | int8 encoder | 589/s | 2.0x | 93.20% | 0 | accepted",
        "2 | student | 15,789/s | 53.1x | 91.40% | 2,500 | refused",  # 1 / (1 / 30,000 + 0.03 ms)
        "3 | student, 8% deferred | 5,085/s | 17.1x | 93.10% | 2,500 | accepted",
        "shipped model | 5,085/s | 17.1x | 93.10%",
    ]
    assert "0.03 ms a text" in page
    assert {"TF-IDF baseline", "share deferred", "0%", "texts a second (log scale)", "1,000"} <= plot_texts(page)[0]
    for row in ("text in, answer out | 297/s | 5,085/s | 17.1x", "if every row were deferred | 300/s | 588/s | 2.0x"):
        assert row in table_rows(sections(page)["Before and after"])
        assert row.replace(" | ", " ") in lines
    for sentence in (
        "17.1x as fast, test accuracy from 92.90% to 92.70%",
        "The drop in test accuracy is between -0.3 and 0.7 points (95% interval)",
        "Shipped: a cascade. Its student defers 8% of the evaluation rows to an encoder",
        "A TF-IDF baseline has test accuracy 90.90% at 10,200 texts a second",
    ):
        assert sentence in page
        assert f"{sentence}." in lines
    assert "also chose" not in page
    assert LAYERS in sections(page)


def test_a_student_has_no_layers_to_show(printed):
    page, shown = compress_page(student(), []), "\n".join(printed(student()))
    assert list(sections(page)) == [SPEED, "Before and after", "Training"]
    assert all("Shipped: a student" in each and "neuron" not in each for each in (page, shown))


def test_students_and_rounds_are_plotted_apart():
    log = [
        {"step": 9000, "loss": 1},
        {"step": 9500, "student": 1, "loss": 1},
        {"step": 10_000, "student": 2, "loss": 1},
        {"step": 10_010, "round": 1, "loss": 1},
    ]
    students, rounds = plot_texts(sections(compress_page(cascade(), log))["Training"])
    assert {"student 1", "student 2", "1,000"} <= students
    assert "10" in rounds
