"""A page's headline, class table and calibration are of --test where there is one."""

import re

import numpy as np
import pytest
from scipy.stats import binomtest

import bertsmith
from bertsmith.tasks.base import Dataset
from bertsmith.tasks.classification.task import Classification
from bertsmith.tasks.comparison import score_interval
from tests import tiny
from tests.report.reading import sections, table_rows


@pytest.mark.pages
def test_finetunes_page_is_of_the_test_rows(encoder, tmp_path):
    data = tiny.write_table(tmp_path / "data.csv", tiny.rows(90))
    test = tiny.write_table(tmp_path / "test.csv", tiny.rows(37, 1))
    result = bertsmith.finetune(data, test=test, out=tmp_path / "out", model=encoder, steps=2)
    page, accuracy = (tmp_path / "out/report.html").read_text(encoding="utf-8"), result.test_metrics["accuracy"]
    assert f"<title>Fine-tuning: test accuracy {accuracy:.2%}</title>" in page
    low, high = map(float, re.search(r"37 test rows, its accuracy is between (.*?)% and (.*?)%", page).groups())
    assert low < 100 * accuracy < high
    fruit = next(row for row in table_rows(sections(page)["Scores by class"]) if row.startswith("fruit"))
    assert int(fruit.split(" | ")[1]) == sum(label == "fruit" for _, label in tiny.rows(37, 1))
    assert "37 test rows" in sections(page)["Calibration"]


@pytest.mark.pages
def test_without_a_test_file_the_headline_says_so(encoder, tmp_path):
    data = tiny.write_table(tmp_path / "data.csv", tiny.rows(200))
    bertsmith.finetune(data, out=tmp_path / "out", model=encoder, steps=2)
    assert "on rows that also chose the model</title>" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("right", "rows"), [(2850, 3080), (120, 200), (200, 200)])
def test_the_interval_of_an_accuracy_is_about_the_binomial_one(right, rows):
    data, decisions = Dataset(None, np.arange(rows), np.ones(rows, int)), (np.arange(rows) < right).astype(int)
    expected = binomtest(right, rows).proportion_ci(method="wilson")
    assert score_interval(Classification(["no", "yes"]), decisions, data) == pytest.approx(expected, abs=0.008)
