"""Headless Chromium, kept off the network, for the page's benchmark and tests."""

import os
import shutil

from selenium import webdriver

FLAGS = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync"]
FLAGS += ["disable-background-networking", "disable-component-update", "window-size=1400,900"]
FLAGS += ["host-resolver-rules=MAP * ~NOTFOUND"]


def chromium() -> webdriver.Chrome:
    options = webdriver.ChromeOptions()
    root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium's sandbox refuses root
    for flag in FLAGS + ["no-sandbox"] * root:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(
        options, webdriver.ChromeService(shutil.which("chromedriver") or "chromedriver")
    )
