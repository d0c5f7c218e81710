"""Headless browsers, kept off the network, for the page's benchmark and tests."""

import os
import shutil

from selenium import webdriver
from selenium.webdriver.remote.webdriver import WebDriver
from selenium.webdriver.support.wait import WebDriverWait

DRIVERS = {"chromium": "chromedriver", "firefox": "geckodriver"}
FLAGS = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync"]
FLAGS += ["disable-background-networking", "disable-component-update"]
FLAGS += ["host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
}


def launch(name: str) -> WebDriver:
    path = shutil.which(DRIVERS[name]) or DRIVERS[name]
    browser: WebDriver
    if name == "firefox":
        firefox = webdriver.FirefoxOptions()
        firefox.add_argument("-headless")
        firefox.binary_location = shutil.which("firefox-esr") or shutil.which("firefox") or ""
        for preference, value in PREFERENCES.items():
            firefox.set_preference(preference, value)
        browser = webdriver.Firefox(firefox, webdriver.FirefoxService(path))
    else:
        chromium = webdriver.ChromeOptions()
        root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium's sandbox refuses root
        for flag in [*FLAGS, "no-sandbox"] if root else FLAGS:
            chromium.add_argument(f"--{flag}")
        browser = webdriver.Chrome(chromium, webdriver.ChromeService(path))
    browser.set_window_size(1400, 1000)
    return browser


def drawn(browser: WebDriver) -> int:
    """Wait for the page, and return the milliseconds that it took to draw."""
    ready = "return document.body?.dataset.ready"
    return int(WebDriverWait(browser, 60, 0.05).until(lambda b: b.execute_script(ready)))
