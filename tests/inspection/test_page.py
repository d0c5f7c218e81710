"""The page, in real browsers."""

import json
import os
import re
import shutil
from contextlib import contextmanager

import pytest
import torch
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin
from selenium.webdriver.support.wait import WebDriverWait

import heed
import inspection.report
from benchmarks.browser import DRIVERS, drawn, launch
from checkpoints.run import Run
from tests.support import ARABIC, random_lm

pytestmark = pytest.mark.slow

TEXT = "The class </script><img src=x onerror=alert(1)> <!-- {data} {"
SENTENCE = "The animal didn't cross the street because it was tired"
LINK = ("it", "animal")
# The least contrast between any text and what lies behind it.
CONTRAST = """
const luminance = (colour) => {
  const [r, g, b] = colour.match(/[\\d.]+/g).map((c) => c < 11 ? c / 3295 : ((c / 255 + 0.055) / 1.055) ** 2.4);
  return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
};
const behind = (node) => {
  const colour = getComputedStyle(node).backgroundColor;
  return colour.startsWith("rgba") ? behind(node.parentElement) : colour;
};
const hasText = (node) => node.offsetParent && [...node.childNodes].some((child) => child.data?.trim());
return Math.min(...[...document.body.querySelectorAll("*")].filter(hasText).map((node) => {
  const ratio = luminance(getComputedStyle(node).color) / luminance(behind(node));
  return Math.max(ratio, 1 / ratio);
}));"""  # noqa: E501


@pytest.fixture(scope="module", params=DRIVERS)
def browser(request):
    required = request.param == "chromium" and os.environ.get("CI")
    if not shutil.which(DRIVERS[request.param]) and not required:
        pytest.skip(f"needs {request.param} and {DRIVERS[request.param]}")
    with launch(request.param) as driver:
        driver.set_page_load_timeout(30)  # a page that hangs fails its test
        yield driver


class Page:
    def __init__(self, browser, path):
        self.browser, self.path = browser, path

    def script(self, code):
        """Run as a script of the page's own, since Firefox hides its names from the driver's."""
        run = """const script = document.createElement("script");
            script.text = `document.currentScript.title = JSON.stringify((() => {${arguments[0]}})() ?? null)`;
            return document.head.appendChild(script).title;"""  # noqa: E501
        return json.loads(self.browser.execute_script(run, code))

    def show(self, maps, address="", **options):
        maps.save(self.path, **options)
        self.open(self.path.as_uri() + address)

    def open(self, url):
        self.browser.get("about:blank")
        self.browser.get(url)
        drawn(self.browser)
        self.point("h1").perform()  # the pointer may be resting on something
        self.script("window.errors = []; onerror = (message) => errors.push(message)")

    @contextmanager
    def frame(self, index):
        self.browser.switch_to.frame(index)
        yield
        self.browser.switch_to.default_content()

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def texts(self, selector):
        script = f"return [...document.querySelectorAll({selector!r})].map((n) => n.textContent)"
        return [re.sub("[\u2068\u2069]", "", text) for text in self.script(script)]

    def text(self, selector):
        return self.texts(selector)[0]

    def click(self, selector, index=0):
        self.all(selector)[index].click()

    def press(self, *keys):
        ActionChains(self.browser, 0).send_keys(*keys).perform()

    def point(self, selector, index=0, x=0, y=0):
        target = self.all(selector)[index]
        return ActionChains(self.browser, 0).move_to_element_with_offset(target, x, y)

    def cell(self):
        """The readout's query, key and value."""
        numbers = re.fullmatch(r".* \((\d+)\) reads .* \((\d+)\): (.*)", self.text("#readout"))
        return int(numbers[1]), int(numbers[2]), numbers[3]

    def ranking(self):
        return list(
            zip(self.texts("#ranks button"), self.texts("#ranks td:nth-child(2)"), strict=True)
        )

    def scroll(self, amount, x, y):
        origin = ScrollOrigin.from_element(self.all("#map")[0], x, y)
        before = self.script("return view()")
        ActionChains(self.browser, 0).scroll_from_origin(origin, 0, amount).perform()
        self.until(lambda: self.script("return view()") != before)

    def in_sight(self, selector, box):
        inner, outer = self.all(selector)[0].rect, self.all(box)[0].rect
        return outer["y"] <= inner["y"] <= outer["y"] + outer["height"] - inner["height"] + 1

    def until(self, condition):
        WebDriverWait(self.browser, 10, 0.02).until(lambda _: condition())


@pytest.fixture
def page(browser, tmp_path):
    page = Page(browser, tmp_path / "page.html")
    yield page
    assert not browser.execute_script("return window.errors")
    ActionChains(browser, 0).reset_actions()


@pytest.fixture
def emulate(browser):
    if browser.name != "chrome":
        pytest.skip("only Chromium can play a phone or a dark system")
    yield lambda what, **settings: browser.execute_cdp_cmd(f"Emulation.{what}", settings)
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": []})


def as_printed(links):
    return [(f"{link.layer}.{link.head}", f"{link.weight:.2f}") for link in links]


def test_the_page_keeps_text_as_text_and_asks_for_nothing(page, lm):
    page.show(lm.attention(TEXT))
    assert page.text("#text") == TEXT and not page.all("img")
    assert page.script("return performance.getEntriesByType('resource').length") == 0
    assert len(page.all("#heads button")) == 8 and page.all("#history")[0].is_displayed()
    assert b'<meta name="generator" content="Heed">' in page.path.read_bytes()[:256]


def test_every_weight_on_the_page_is_within_the_documented_error(page):
    error = 0.00013
    maps = random_lm(context=64).attention(SENTENCE)
    page.show(maps, head=(1, 2))
    rows = "const all = [...Array(count()).keys()]; return all.map((q) => all.map((k) => WEIGHT[level(q, k)]))"  # noqa: E501
    assert (torch.tensor(page.script(rows)) - maps.weights[1, 2]).abs().max() < error
    page.click("#words")
    assert (torch.tensor(page.script(rows)) - maps.words().weights[1, 2]).abs().max() < 5 * error


def test_pointing_gives_weights_surprise_and_predictions(page, lm):
    maps = lm.attention(SENTENCE)
    page.show(maps, "#head=1.2")
    page.point("#text span", 5).perform()
    tinted = [
        "background" in (span.get_attribute("style") or "") for span in page.all("#text span")
    ]
    assert any(tinted[:6]) and not any(tinted[6:])
    assert re.fullmatch(r"\d\.\d{3}", weight := page.text("#reads td:last-child"))
    assert float(weight) == pytest.approx(maps.weights[1, 2, 5].max().item(), abs=0.0006)
    assert page.text("#reads th") == "Head 1.2 reads most"
    assert f"cost {maps.surprise[5]:.2f} bits" in page.text("#token")
    assert page.texts("#likeliest td:first-child") == [label for label, _ in maps.likeliest[5]]
    page.point("#map", y=120).perform()
    query, key, value = page.cell()
    assert float(value) == pytest.approx(maps.weights[1, 2, query, key].item(), abs=0.0006)
    page.click("#by-surprise")
    blues = page.script("return [...$('text').children].map((span) => span.shade?.pixel[2])")
    assert blues[0] is None and blues[1 + maps.surprise[1:].argmin()] == max(blues[1:]) > min(
        blues[1:]
    )


def test_everything_follows_the_slider_and_the_selection_stays(page, lm, run):
    page.show(lm.attention(SENTENCE), head=(1, 2), link=LINK)
    steps = sorted({checkpoint["step"] for checkpoint in Run(run).checkpoints().values()})
    pictures = "return ['#map', '#heads canvas', '#history'].map((s) => document.querySelector(s).toDataURL())"  # noqa: E501
    before = page.script(pictures)
    assert page.text("h1") == f"book, step {lm.step}"
    page.all("#step")[0].send_keys(Keys.HOME, Keys.ARROW_RIGHT, Keys.ARROW_RIGHT)
    earlier = heed.load(run, steps[2], device="cpu").attention(SENTENCE)
    assert page.text("h1") == f"book, step {steps[2]}" and "Layer 1, head 2" in page.text("#title")
    assert dict(page.ranking()) == dict(as_printed(earlier.link(*LINK)))
    label, chance = earlier.words().likeliest[SENTENCE.split().index("it")][0]
    assert page.texts("#likeliest td")[:2] == [label, f"{chance:.1%}"]
    assert all(now != then for now, then in zip(page.script(pictures), before, strict=True))
    page.point("#history", x=page.all("#history")[0].rect["width"] // 2 - 4).click().perform()
    assert page.text("h1") == f"book, step {steps[-1]}"
    assert f"{lm.history().validations[-1][1]:.3f} bits" in page.text("#history-readout")


def test_a_link_ranks_as_the_command_does_and_outlives_a_switch(page, lm):
    maps = lm.attention(SENTENCE)
    page.show(maps.words())
    assert page.text("nav [aria-pressed=true]") == "Words"
    page.click("#text span", 7)
    page.click("#text span", 1)
    assert (
        page.ranking() == as_printed(maps.link(*LINK))
        and page.text("#link") == "“it” reads “animal”"
    )
    assert page.text("#ranks td:last-child").startswith(maps.link(*LINK)[0].rival)
    page.click("#pieces")
    assert len(page.all("#text span")) == len(maps.labels) > 10
    assert page.ranking() == as_printed(maps.link(*LINK))
    assert "".join(page.texts("#text .picked")) == " animal it"


def test_the_address_holds_the_view_and_back_walks_the_selections(page, lm):
    page.show(lm.attention(SENTENCE), "#head=9.9&picked=999,x&zoom=1&cell=-1,2&step=7.5")
    first = page.text("#title")
    page.press("[", "s")
    page.click("#heads button", 6)
    page.click("#zoom-in")
    page.point("#map", y=120).click().perform()
    page.point("h1").perform()
    shown = "return ['h1', '#title', '#readout', '#prompt'].map((s) => document.querySelector(s).textContent).concat($('map').toDataURL())"  # noqa: E501
    view, url = page.script(shown), page.browser.current_url
    assert re.search(r"#step=\d+&head=1\.2&surprise&token=\d+&cell=\d+,\d+&zoom=\d+,\d+,\d+$", url)
    for _ in range(4):
        page.browser.back()
    page.until(lambda: page.text("#title") == first and page.text("h1") == f"book, step {lm.step}")
    for _ in range(4):
        page.browser.forward()
    page.until(lambda: page.script(shown) == view)
    page.open(url)
    assert page.script(shown) == view


def test_the_wheel_zooms_and_a_drag_moves_without_choosing_a_cell(page, lm):
    page.show(lm.attention(SENTENCE))
    page.scroll(-100, 0, 0)
    page.until(lambda: "zoom=" in page.browser.current_url)
    _, _, size = page.script("return view()")
    page.point("#map").click_and_hold().move_by_offset(-150, 150).release().perform()
    last = page.script("return count()") - size
    page.until(lambda: page.browser.current_url.endswith(f"&zoom=0,{last},{size}"))
    assert "cell" not in page.browser.current_url


@pytest.mark.parametrize(("text", "x"), [(SENTENCE, -70), (ARABIC, 70)])
def test_the_cell_under_the_wheel_stays_and_the_readout_follows(page, text, x):
    page.show(random_lm(context=400).attention(text * 5))
    page.point("#map", x=x, y=110).perform()
    cell = page.cell()
    for amount in [-100] * 12 + [100] * 3:
        page.scroll(amount, x, 110)
        assert page.cell() == cell
    page.point("h1").perform()
    page.point("#map", x=x, y=110).perform()
    assert page.cell() == cell
    page.script("adjust({ zoom: [0, 0, 10] })")  # in a corner, zooming out must move the cell
    page.scroll(100, x, 110)
    shown = page.cell()
    page.point("h1").perform()
    page.point("#map", x=x, y=110).perform()
    assert page.cell() == shown


def test_the_wheel_zooms_by_how_far_it_turned(page):
    maps = random_lm(context=100).attention("abcdefghi " * 10)
    turn = """const box = $("map").getBoundingClientRect();
        const place = { clientX: box.x + box.width / 2, clientY: box.y + box.height / 2 };
        for (const deltaY of %s) $("map").dispatchEvent(new WheelEvent("wheel", { deltaY, ...place }));
        return view()[2];"""  # noqa: E501
    for trackpad_or_mouse in ([-2] * 100, [-100] * 2, [-200]):
        page.show(maps)
        assert page.script(turn % trackpad_or_mouse) == 64
    assert page.script(turn % ([0.5] * 200)) == 80


def test_a_click_on_a_cell_scrolls_the_text_to_its_token(page):
    page.show(random_lm(context=1000, layers=1).attention("abcdefghi\n" * 100))
    page.point("#map", x=-50, y=180).click().perform()
    assert page.cell()[0] > 700 and page.in_sight("#text .query", "#text")


def test_a_head_that_the_page_lacks_is_named_at_the_top(page, monkeypatch):
    monkeypatch.setattr(inspection.report, "PAGE_CELLS", 6)
    page.show(random_lm().attention("abc"), "#head=1.3", head=(0, 2))
    assert page.text("#notice").startswith("This page has no head 1.3, so it opened at head 0.2.")
    assert page.text("#notice").endswith("holds 1 of 8 heads.")  # it has no other snapshots
    assert page.all("#notice")[0].rect["y"] < 60
    page.open(page.path.as_uri() + "#head=<img src=x>")
    assert "<img src=x>" in page.text("#notice") and not page.all("img")
    page.open(page.path.as_uri() + "#head=0.2")
    assert "has no" not in page.text("#notice")


def test_the_zoom_outlives_a_switch_to_words(page):
    page.show(random_lm(context=64).attention(SENTENCE), "#zoom=23,4,26")  # from " the", " animal"
    page.click("#words")
    assert page.script("return view()") == [4, 1, 5]
    page.click("#pieces")
    assert page.script("return view()") == [23, 4, 26]


def test_the_chosen_cell_stays_in_view_on_a_switch_to_words(page):
    text = "a b c d e f g h i j k " + "long" * 10  # the rows are one word, and the columns ten
    page.show(random_lm(context=64).attention(text), "#cell=50,18&zoom=40,0,20")
    for button, cell in (("#words", (11, 9)), ("#pieces", (50, 18))):
        page.click(button)
        top, left, size = page.script("return view()")
        assert page.cell()[:2] == cell and "zoom=" in page.browser.current_url
        assert cell[0] in range(top, top + size) and cell[1] in range(left, left + size)


def test_a_link_of_the_command_is_picked_as_whole_words(page):
    page.show(random_lm(context=64).attention(SENTENCE), link=("it", "the street"))
    assert "".join(page.texts("#text .picked")) == " the street it"


def test_a_drag_of_the_slider_is_one_entry_in_the_history(page, lm):
    page.show(lm.attention(SENTENCE), "#step=0")
    width = int(page.all("#step")[0].rect["width"])
    drag = page.point("#step", x=8 - width // 2).click_and_hold()
    for _ in range(6):
        drag.move_by_offset(width // 7, 0)
    drag.release().perform()
    assert page.script("return state.snapshot") > 2 and "step=0" not in page.browser.current_url
    page.browser.back()
    page.until(lambda: page.text("h1") == "book, step 0")


@pytest.mark.parametrize("width", [1400, 760])
def test_nothing_moves_as_the_pointer_does(page, width):
    page.show(random_lm(context=200).attention(f"a {'long' * 15} {ARABIC} 你\n b").words())
    page.browser.set_window_size(width, 1000)
    places = """return [...Array(count()).keys()].map((query) => {
        point({ query, key: Math.min(query, 1) });
        const nodes = document.querySelectorAll("#reading tr, #reading th, section, #map");
        return JSON.stringify([...nodes].map((node) => node.getBoundingClientRect()));
    })"""
    layouts = set(page.script(places))
    page.browser.set_window_size(1400, 1000)
    assert len(layouts) == 1


def test_the_keyboard_reaches_everything(page, lm):
    maps = lm.attention(SENTENCE)
    page.show(maps)
    page.click("#words")
    page.press("..", Keys.ENTER, "......", Keys.ENTER)
    assert page.text("#link") == "“it” reads “animal”"
    page.script("$('zoom-in').focus()")
    page.press(Keys.ENTER)  # presses the button, and picks nothing
    assert "zoom=" in page.browser.current_url and page.text("#link") == "“it” reads “animal”"
    page.press(Keys.TAB, Keys.TAB, Keys.ENTER)
    assert page.text("#title").startswith("Layer {}, head {}".format(*maps.link(*LINK)[1]))
    page.press("," * 7)
    assert page.script("return view()[0]") == 0 and page.text("#text .query") == "The"


def test_a_long_page_keeps_the_asked_heads_and_scrolls_to_them(page, monkeypatch, capsys):
    maps = random_lm(context=999, layers=20).attention("a b " * 150 + SENTENCE)
    monkeypatch.setattr(inspection.report, "PAGE_CELLS", 60 * 656 * 655 // 2)
    page.show(maps, head=(19, 3), link=LINK)
    assert len(page.all("#heads button")) == 60 and "60 of 80 heads" in capsys.readouterr().err
    assert page.text("#link").startswith("Partial ranking")
    shown, exact = page.ranking(), maps.link(*LINK)[:10]
    assert shown[0] == as_printed(exact)[0] and len(shown) == 10
    assert {f"{link.layer}.{link.head}" for link in exact} <= set(page.script("return data.heads"))
    for _ in range(2):
        assert page.in_sight("#heads [aria-pressed=true]", "#heads")
        assert page.in_sight("#text .query", "#text") and page.in_sight("#text .picked", "#text")
        page.script("$('text').scrollTop = 0; $('heads').scrollTop = 9999")
        page.click("#ranks button", min(range(10), key=lambda n: float(shown[n][0])))


def test_masked_cells_say_so(page):
    page.show(random_lm(attention="window", window=3).attention("abcdefghijkl"), "#cell=9,1")
    assert page.cell() == (9, 1, "0, masked")
    clear = (
        "return [1, 8].map((key) => painted.getContext('2d').getImageData(key, 9, 1, 1).data[3])"
    )
    assert page.script(clear) == [0, 255]


def test_every_piece_of_arabic_and_chinese_can_be_picked(page):
    page.show(random_lm(context=128).attention(f"{ARABIC} 你好"))
    rooms = "return [...$('text').children].map((s) => Math.max(...[...s.getClientRects()].map((r) => r.width)))"  # noqa: E501
    assert min(page.script(rooms)) >= 6
    page.click("#text span", 3)
    assert page.browser.current_url.endswith("picked=3&token=3")
    page.click("#words")
    lefts = [span.rect["x"] for span in page.all("#text span")[:8]]
    assert lefts == sorted(lefts, reverse=True)


def test_a_phone_gets_one_readable_column(page, emulate, lm):
    emulate("setDeviceMetricsOverride", width=390, height=800, deviceScaleFactor=2, mobile=True)
    page.show(lm.attention(SENTENCE), link=LINK)
    assert page.script("return [document.documentElement.scrollWidth, innerWidth]") == [390, 390]
    assert page.script("return frame().side") > 250 and page.all("#ranks tr")[3].rect["y"] < 700
    page.script("$('map').scrollIntoView({block: 'center'})")
    box, linked = page.script("return $('map').getBoundingClientRect()"), page.cell()
    for kind, points in (("Start", [{"x": box["x"] + 120, "y": box["y"] + 320}]), ("End", [])):
        touch = {"type": f"touch{kind}", "touchPoints": points}
        page.browser.execute_cdp_cmd("Input.dispatchTouchEvent", touch)
    page.until(lambda: "cell=" in page.browser.current_url)
    assert page.cell() != linked


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_enough_contrast(page, emulate, lm, scheme):
    emulate("setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
    page.show(lm.attention(SENTENCE), link=LINK)
    paper = page.all("section")[0].value_of_css_property("background-color")
    assert ("255, 255, 255" in paper) == (scheme == "light")
    for key in (Keys.ARROW_RIGHT, Keys.ARROW_DOWN, "s"):
        assert page.script(CONTRAST) >= 4.5
        page.press(key)
    assert page.script(CONTRAST) >= 4.5


@pytest.mark.parametrize("hiding", ["", "width: 0", "display: none", "content-visibility: hidden"])
def test_a_notebooks_views_draw_once_they_have_room(page, hiding):
    """A notebook that is reopened loads its outputs before it gives them room."""
    texts = ("a", TEXT)
    views = [random_lm(context=64).attention(text)._repr_html_() for text in texts]
    page.path.write_bytes(f"<meta charset=utf-8><div style='{hiding}'>{''.join(views)}".encode())
    page.browser.get(page.path.as_uri())
    for frame in range(2):
        with page.frame(frame):
            drawn(page.browser)
    # Then it is shown, hidden behind another tab, and shown again.
    for style in ("", hiding, ""):
        page.browser.execute_script("document.querySelector('div').style = arguments[0]", style)
    for frame, text in enumerate(texts):
        page.browser.execute_script("arguments[0].scrollIntoView()", page.all("iframe")[frame])
        with page.frame(frame):
            page.until(lambda: page.script("return $('map').width") > 300)
            picture = page.script("return $('map').toDataURL()")
            page.script("delete data.pieces.widest; drawnWith.clear(); render()")
            assert page.script("return $('map').toDataURL()") == picture
            page.click("#words")
            assert page.text("#text") == text and page.text("nav [aria-pressed=true]") == "Words"


def test_a_notebook_that_is_not_trusted_says_why_it_has_no_view(page):
    view = random_lm().attention("a")._repr_html_()
    page.path.write_bytes(f"<meta charset=utf-8><body>{view}".encode())
    page.browser.get(page.path.as_uri())
    assert not page.all("body")[0].text
    # These are the elements that Jupyter removes.
    page.script("document.querySelectorAll('style, iframe').forEach((node) => node.remove())")
    assert "trusted notebook" in page.all("body")[0].text
