"""The page's size and time to draw, on a model's real maps, beside BertViz if it is installed."""

import argparse
import dataclasses
import importlib.util
import tempfile
from pathlib import Path

from model.loaded import load
from selenium.webdriver.support.wait import WebDriverWait

from benchmarks.browser import chromium
from benchmarks.common import verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M")
    given = parser.parse_args()
    lm = load(given.model)
    ids = lm.encode(given.corpus.read_text("utf-8-sig")[:20_000])
    layers = list(range(36 // lm.model.config.heads))  # the first, whose diffuse maps pack worst
    for length in (256, 1024):
        maps = lm.attention(lm.decode(ids[:length]))
        maps = dataclasses.replace(maps, layers=layers, weights=maps.weights[layers])
        with tempfile.TemporaryDirectory() as folder, chromium() as browser:
            maps.save(path := Path(folder, "page.html"))
            browser.get(path.as_uri())
            drawn = WebDriverWait(browser, 60).until(
                lambda b: b.execute_script("return document.body.dataset.ready")
            )
            size = path.stat().st_size
        print(f"{list(maps.weights.shape)}: {size / 1e6:.2f} MB, drawn in {drawn} ms")
        if length == 1024:
            verdict("MB", size / 1e6, 20, at_most=True)
            verdict("seconds to draw", int(drawn) / 1e3, 2, at_most=True)
        elif importlib.util.find_spec("bertviz"):
            from bertviz import model_view

            theirs = model_view(list(maps.weights[:, None]), maps.labels, html_action="return").data
            verdict("times smaller than BertViz", len(theirs.encode()) / size, 15)


if __name__ == "__main__":
    main()
