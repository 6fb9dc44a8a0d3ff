import html
import io
import re
from dataclasses import replace

import matplotlib
import pytest
from rich.console import Console

from bertsmith.report.profile.page import profile_page
from bertsmith.report.profile.text import fastest_exchange, format_bandwidth, profile_tables
from bertsmith.results import Forecast
from tests.profiles import one_process, profile
from tests.report.reading import plot_texts


@pytest.fixture(scope="module")
def page():
    return profile_page(profile())


def printed(result):
    console = Console(file=io.StringIO(), width=80)
    console.print(*profile_tables(result), sep="\n")
    return console.file.getvalue()


def test_the_page_leads_with_the_recommendation_and_lists_every_timing(page):
    assert page.index("--exchange topk:0.01 --overlap") < page.index(profile().reason) < page.index("<table")
    assert len(re.findall("<td>(?:overlapped|serial|)</td>", page)) == len(profile().exchanges) == 22
    cells = ("allreduce", "serial", "4,402 ms", "47.0 MB", "4,233 ms", "-")
    assert "".join(f"<td>{cell}</td>" for cell in cells) in page
    assert re.findall('class="chosen"><td>(.*?)</td><td>(.*?)</td>', page) == [("topk:0.01", "overlapped")]


def test_the_plots_name_their_parts(page):
    breakdown, bandwidth = plot_texts(page)
    assert {"forward", "communicate", "measured step", "fp16, serial", "no exchange", "4,402 ms"} <= breakdown
    assert {"measured link, 95.6 Mbit/s", "break-even, serial", "powersgd:4", "10 Gbit/s"} <= bandwidth
    assert "predicted milliseconds per step, 2 processes" in bandwidth


def test_the_page_loads_nothing(page):
    assert set(re.findall(r'(?:href="|src="|url\()(.)', page)) == {"#"}
    assert not re.search("<script|<link|@import", page)


def test_users_text_stays_text():
    name = "<script>$\\bad{$ [/bold] {{ 1 }}\x1b"
    result, settings = replace(one_process(), model=name, reason=name), matplotlib.rcParams["svg.fonttype"]
    page = profile_page(result)
    assert "<script>" not in page
    assert html.unescape(page).count(name.replace("\x1b", "\\x1b")) == 3
    assert matplotlib.rcParams["svg.fonttype"] == settings
    assert printed(result).count(name.replace("\x1b", "\\x1b")) == 2


def test_one_process_has_forecasts_but_no_link():
    page = profile_page(one_process())
    assert "measured link" not in page
    assert "powersgd:4" in plot_texts(page)[1]
    assert "no link was measured" in page
    assert "powersgd:4 up to" in printed(one_process())


def test_the_tables_fit_80_columns_with_a_line_for_each_timing():
    shown = printed(profile(mbit=10))
    assert "…" not in shown
    assert len(re.findall(r"(?m)^ \S.* ms .*B .* ms .*(?:bit/s|-) *$", shown)) == 22
    assert "Recommended: --exchange topk:0.01 --overlap" in shown


def test_the_best_exchange_keeps_the_optimizer():
    steps = {"none": 1.0, "local:16": 6.0, "signsgd": 3.0, "allreduce": 9.0, "fp16": 5.0}
    assert fastest_exchange(Forecast(processes=2, bandwidth_mbit=10, step_ms=steps)) == "fp16"


def test_rates():
    assert [format_bandwidth(mbit) for mbit in (95.62, 999.9, 21_544)] == ["95.6 Mbit/s", "1 Gbit/s", "21.5 Gbit/s"]
