"""The pages at / and /docs, in Chromium."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

import bertsmith
from tests import tiny
from tests.serving.servers import serve

CHROMIUM = os.environ.get("BERTSMITH_CHROMIUM") or shutil.which("chromium")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH, or BERTSMITH_CHROMIUM")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET) as browser:
        yield browser


@pytest.fixture
def visit(browser, models):
    @contextmanager
    def open_page(model, path="/", **options):
        """Open a page, and see afterwards that it asked only its server, and that no script failed or was blocked."""
        requests, errors = [], []
        with serve(models(model), **options) as client, browser.new_page() as page:
            page.on("request", lambda request: requests.append(request.url))
            page.on("pageerror", lambda error: errors.append(error))
            page.on("console", lambda message: "status of 4" in message.text or errors.append(message.text))
            page.goto(client.url + path)
            yield page
        assert not errors and requests and all(url.startswith(f"{client.url}/") for url in requests)

    return open_page


def test_scores_are_bars_and_labels_stay_text(visit, models):
    model = bertsmith.load(models("many labels"))
    (expected,) = model.predict(["my old cat"])
    with visit("many labels") as page:
        page.get_by_label("Text", exact=True).press_sequentially("my old cat")
        expect(page.locator(".chosen .score")).to_have_text(f"{expected.score:.1%}")
        assert page.locator(".chosen bdi").text_content() == expected.label
        bar, track = (page.locator(f".chosen {each}").bounding_box()["width"] for each in (".bar b", ".bar"))
        assert bar / track == pytest.approx(expected.score, abs=0.01)
        page.get_by_role("button", name="Show all 12").click()
        assert sorted(page.locator("bdi").all_text_contents()) == sorted(model.labels)
        assert not page.locator("img").count() and page.title() == "model"
        page.fill("#first", "")
        expect(page.locator("#answer")).to_be_empty()


def test_an_embedder_compares_two_texts(visit, models):
    first, second = bertsmith.load(models("embedding")).embed(["my old cat", "a red plum"])
    with visit("embedding") as page:
        page.fill("#first", "my old cat")
        page.fill("#second", "a red plum")
        expect(page.locator(".value")).to_have_text(
            f"{first @ second / (first @ first * (second @ second)) ** 0.5:.3f}"
        )


def test_entities_are_marked_in_the_text_which_stays_text(visit, models):
    text = "😀😀 my cat <script>document.title = 1</script>\n<b>old</b> plum &amp; a fig"
    entities = bertsmith.load(models("tagging")).predict([text])[0].entities
    with visit("tagging") as page:
        page.fill("#first", text)
        expect(page.locator("mark")).to_have_count(len(entities))
        assert page.locator("mark span").all_text_contents() == [each.text for each in entities] != []
        assert page.locator("mark small").all_text_contents() == [each.label for each in entities]
        page.locator("mark small").evaluate_all("labels => labels.forEach(each => each.remove())")
        assert page.locator(".marked").text_content() == text
        assert page.locator("#second").is_hidden() and page.title() == "model"


def test_several_labels_of_a_pair_and_a_value(visit, models):
    with visit("multilabel") as page:
        page.fill("#first", "a red fox")
        page.fill("#second", "my plum")
        (expected,) = bertsmith.load(models("multilabel")).predict([("a red fox", "my plum")])
        expect(page.locator(".chosen .score")).to_have_text([f"{score:.1%}" for score in expected.scores])
        assert page.locator(".chosen bdi").all_text_contents() == expected.labels != []
    with visit("regression") as page:
        page.fill("#first", "a red fox")
        (expected,) = bertsmith.load(models("regression")).predict(["a red fox"])
        assert float(page.locator(".value").text_content()) == pytest.approx(expected.value, rel=1e-4)


def test_the_page_asks_for_the_key_and_shows_errors(visit, monkeypatch):
    monkeypatch.setenv("BERTSMITH_API_KEY", "secret")
    with visit("classification", payload_limit=100) as page:
        page.fill("#key", "wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("That is not the server's key.")
        page.fill("#key", "secret")
        page.keyboard.press("Enter")
        page.fill("#first", "cat")
        expect(page.locator(".bars li")).to_have_count(3)
        page.fill("#first", "cat " * 100)
        expect(page.get_by_role("alert")).to_contain_text("over the limit of 100 bytes")
        expect(page.locator("#answer")).to_be_empty()


def test_the_api_page_lists_each_route_and_can_try_it(visit):
    with visit("classification", "/docs") as page:
        expect(page.locator(".operation h2")).to_have_text(
            ["POST /predict", "GET /info", "GET /health", "GET /metrics"]
        )
        assert "undefined" not in page.locator("main").text_content()
        for operation in page.locator(".operation").all():
            operation.get_by_role("button").click()
            expect(operation.locator("pre")).to_contain_text("200 OK")
        assert '"label":"animal"' in page.locator("pre").first.text_content()


def test_the_page_says_when_the_model_abstains(visit, models):
    texts = [text for text, _ in tiny.rows(30, seed=3, longest=20)]
    flags = [each.abstain for each in bertsmith.load(models("abstaining")).predict(texts)]
    with visit("abstaining") as page:
        for abstain in (True, False):
            page.fill("#first", texts[flags.index(abstain)])
            expect(page.locator(".abstain")).to_have_count(int(abstain))
            expect(page.locator(".chosen")).to_have_count(int(not abstain))
