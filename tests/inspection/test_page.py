"""The page, in a real browser."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

import inspection.page
from benchmarks.browser import chromium
from tests.support import ARABIC, random_lm

TEXT = "The class </script><img src=x onerror=alert(1)> <!-- /*DATA*/"


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromedriver") and not os.environ.get("CI"):
        pytest.skip("needs chromium and chromedriver")
    with chromium() as driver:
        yield driver


def ready(browser: webdriver.Chrome):
    WebDriverWait(browser, 20, 0.05).until(
        lambda b: b.find_elements("css selector", "body[data-ready]")
    )


@pytest.fixture
def show(browser, tmp_path):
    def call(maps, address=""):
        maps.save(tmp_path / "page.html")
        browser.get("about:blank")
        browser.get((tmp_path / "page.html").as_uri() + address)
        ready(browser)
        return lambda selector: browser.find_elements("css selector", selector)

    yield call
    assert browser.get_log("browser") == []


def test_the_page_keeps_text_as_text_and_asks_for_nothing(browser, show, lm):
    find = show(lm.attention(TEXT))
    assert find("#text")[0].get_attribute("textContent") == TEXT and not find("img")
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert len(find("#heads button")) == 8 and find("#history")[0].is_displayed()


def test_pointing_tints_the_past_and_reads_values(browser, show, lm):
    maps = lm.attention(TEXT)
    find = show(maps, "#head=1.2")
    ActionChains(browser, 0).move_to_element(find("#text span")[5]).perform()
    tinted = ["background" in span.get_attribute("style") for span in find("#text span")]
    assert any(tinted[:6]) and not any(tinted[6:])
    ActionChains(browser, 0).move_to_element_with_offset(find("#map")[0], 0, 120).perform()
    readout = find("#readout")[0].text
    query, key = (int(part.split(")")[0]) for part in readout.split("\u2069 (")[1:])
    assert float(readout.split(": ")[-1]) == pytest.approx(
        maps.weights[1, 2, query, key].item(), abs=0.01
    )
    find("#zoom-in")[0].click()
    assert browser.execute_script("return view.size") == len(maps.labels) // 2


def test_clicking_two_words_ranks_heads_as_the_command_does(browser, show, lm):
    maps = lm.attention("The animal didn't cross the street because it was tired")
    find = show(maps)
    find("#words")[0].click()
    find("#text span")[7].click()
    find("#text span")[1].click()
    shown = [float(cell.text) for cell in find("#ranks td:nth-child(2)")]
    assert shown == pytest.approx([link.weight for link in maps.link("it", "animal")], abs=0.011)
    ActionChains(browser, 0).send_keys(Keys.ARROW_DOWN).perform()
    address, title = browser.current_url, find("#title")[0].text
    browser.refresh()
    ready(browser)
    assert address.endswith("&words&picked=7,1") and title.startswith("Layer 1")
    assert find("#title")[0].text == title and find("#ranking")[0].is_displayed()


def test_arabic_runs_from_the_right(show):
    spans = show(random_lm(context=99).attention(ARABIC).words())("#text span")
    lefts = [span.rect["x"] for span in spans]
    assert len(lefts) == 8 and lefts == sorted(lefts, reverse=True)


def test_a_page_that_is_too_large_says_what_it_left_out(show, lm, monkeypatch, capsys):
    monkeypatch.setattr(inspection.page, "MAX_CELLS", 3 * len(lm.encode(TEXT)) ** 2)
    find = show(lm.attention(TEXT))
    assert len(find("#heads button")) == 5 and find("#left-out")[0].text.count(",") == 2
    assert "left out" in capsys.readouterr().err


def test_two_pages_share_a_notebook(browser, lm, tmp_path):
    cells = "".join(lm.attention(text)._repr_html_() for text in ("one", TEXT))
    (tmp_path / "notebook.html").write_bytes(("<meta charset=utf-8>" + cells).encode())
    browser.get((tmp_path / "notebook.html").as_uri())
    for frame, text in enumerate(("one", TEXT)):
        browser.switch_to.frame(frame)
        ready(browser)
        assert browser.find_element("id", "text").get_attribute("textContent") == text
        browser.switch_to.default_content()
