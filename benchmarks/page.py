"""The page's size and speed on a model's real maps, beside BertViz's size if it is installed."""

import argparse
import importlib.util
import statistics
import tempfile
from pathlib import Path

from benchmarks.browser import DRIVERS, drawn, launch
from benchmarks.common import verdict
from heed import load

# From an event to the end of the next frame, so that style, layout and paint are counted.
TIMED = """const [selector, type, done] = arguments, began = performance.now();
document.querySelector(selector).dispatchEvent(new MouseEvent(type));
requestAnimationFrame(() => setTimeout(() => done(performance.now() - began)));"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--browser", choices=DRIVERS, default="chromium")
    parser.add_argument("--tokens", type=int, default=1000)
    options = parser.parse_args()
    lm = load(options.model)
    ids = lm.encode(options.corpus.read_text("utf-8-sig")[: 20 * options.tokens])
    maps = lm.attention(lm.decode(ids[: options.tokens]))
    with tempfile.TemporaryDirectory() as folder, launch(options.browser) as browser:
        maps.save(path := Path(folder, "page.html"))
        browser.get(path.as_uri())
        size, opening = path.stat().st_size, drawn(browser)
        tokens = (f"#text span:nth-child({len(maps.labels) * n // 20})" for n in range(1, 21))
        hovers = [browser.execute_async_script(TIMED, token, "pointermove") for token in tokens]
        switch = browser.execute_async_script(TIMED, "#words", "click")
    print(f"{list(maps.weights.shape)} in {options.browser}:")
    verdict("MB", size / 1e6, 20, at_most=True)
    verdict("seconds to draw", opening / 1e3, 2, at_most=True)
    verdict("ms for a hover, median of 20", statistics.median(hovers), 50, at_most=True)
    verdict("ms for the slowest hover", max(hovers), 50, at_most=True)
    verdict("seconds to switch to words", switch / 1e3, 1, at_most=True)
    if options.tokens <= 256 and importlib.util.find_spec("bertviz"):  # it fails on long texts
        from bertviz import model_view

        theirs = model_view(list(maps.weights[:, None]), maps.labels, html_action="return").data
        verdict("times smaller than BertViz", len(theirs.encode()) / size, 15)


if __name__ == "__main__":
    main()
