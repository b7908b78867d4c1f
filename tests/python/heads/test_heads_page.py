"""The HTML report, in a real browser."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from multihead.heads import scan
from multihead.heads.probes import PASSAGE

MARKUP = "</script><script>document.body.remove()</script><!-- <img src=x> $data &amp;"
TEXT = f"{MARKUP} café 注意力 👩‍🔬 שלום\n\ndone"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page offline. It must ask for nothing else and report no error."""
    page, problems = browser.new_page(offline=True), []
    path = tmp_path / "report.html"
    page.on("pageerror", problems.append)
    page.on("console", problems.append)
    page.on("request", lambda request: request.url == path.as_uri() or problems.append(request))

    def open_page(html, in_frame=False):
        path.write_text(html, encoding="utf-8")
        page.goto(path.as_uri())
        root = page.frame_locator("iframe") if in_frame else page
        root.locator("body[data-ready]").wait_for()
        return root

    yield open_page
    page.close()
    assert problems == []


@pytest.fixture(scope="module")
def report(tiny):
    return scan(*tiny("llama", max_position_embeddings=256), text={MARKUP: TEXT}, ablate="0.1")


@pytest.mark.parametrize("in_notebook", [False, True])
def test_text_stays_text(show, report, in_notebook):
    page = show(report._repr_html_() if in_notebook else report.to_html(), in_notebook)
    assert page.locator("#text").text_content() == TEXT
    assert page.locator("#samples button").first.text_content() == MARKUP
    assert MARKUP in page.locator("#ablations").text_content()
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)


def test_a_clicked_head_shows_its_scores_and_pattern(show, report):
    page = show(report.to_html())
    page.click('[data-head="1.2"]')
    assert page.text_content("#head-name") == "Head 1.2"
    assert f"previous{report['1.2'].scores['previous']:.2f}" in page.text_content("#head-scores")

    pattern, query = report.patterns[0], 9
    page.hover(f'#text [data-index="{query}"]')
    strongest = [pattern.pieces[key].strip() for key in (query, pattern.keys[6, query, 0])]
    assert page.locator("#readout bdi").all_text_contents()[:2] == strongest
    weights = np.array(page.locator("#readout span").all_text_contents(), float)
    assert weights == pytest.approx(pattern.weights[6, query, : len(weights)], abs=0.01)
    page.locator("#text").press("ArrowRight")
    assert page.get_attribute("#text .query", "data-index") == str(query + 1)

    page.get_by_role("button", name="Subject and verb").click()
    assert "the teacher who helped" in page.text_content("#text")


def test_grid_colours_and_table_order(show, report):
    page = show(report.to_html())
    page.locator("#modes button", has_text="Uniform").click()
    expected = [head.scores["uniformity"] for head in report.heads]
    assert np.array(page.locator(".cell").all_text_contents(), float) == pytest.approx(
        expected, abs=0.006
    )
    colours = page.locator(".cell").evaluate_all(
        "all => all.map(c => getComputedStyle(c).background)"
    )
    assert len(set(colours)) > 4

    ranked = [head.name for head in report.ranked("uniformity")]
    for order in (ranked, ranked[::-1]):
        page.locator("#all-heads th", has_text="uniformity").click()
        assert page.locator("#all-heads td:first-child").all_text_contents() == order
    page.locator("#all-heads tbody tr").first.click()
    assert page.text_content("#head-name") == f"Head {ranked[-1]}"


def test_a_long_text_makes_a_small_page_that_says_what_it_draws(show, tiny):
    sizes = {"num_hidden_layers": 4, "num_attention_heads": 16, "max_position_embeddings": 1024}
    report = scan(*tiny("llama", **sizes), text=PASSAGE * 12)
    assert len(report.to_html()) < 1_500_000
    page = show(report.to_html())
    assert page.locator("#text span").count() == 1024
    assert f"{report.patterns[0].omitted:,} tokens: scored" in page.text_content("#pattern-note")

    page.click('[data-head="3.15"]')
    page.locator('#text [data-index="1000"]').dispatch_event("pointerover")
    marked = page.locator("#text .key").evaluate_all("all => all.map(s => Number(s.dataset.index))")
    assert report.patterns[0].keys[63, 1000, 0] in marked


def test_a_phone_needs_no_sideways_scrolling(show, tiny, treebank):
    page = show(scan(*tiny("bert"), conllu=treebank).to_html())
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert "nsubj" in page.inner_text("#relations")


def test_a_report_without_patterns(show, tiny):
    page = show(scan(*tiny("gpt2"), text="x", draw=False).to_html())
    assert page.locator(".cell").count() == 8
    assert page.is_hidden("#pattern")
