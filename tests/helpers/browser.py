"""This drives headless Chromium on the pages of a server under test."""

import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.support import eventually

FLAGS = (
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync", "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)  # fmt: skip


@contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program or not (driver_program := shutil.which("chromedriver")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in (
        *FLAGS,
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ):  # As root, it will not start with a sandbox.
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver_program)) as driver:
        yield driver


class Page:
    def __init__(self, driver, server, path="/ui", width=1200, height=800):
        self.driver = driver
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600}
        driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        driver.get("about:blank")
        driver.get_log("browser")
        driver.get(server.url + path)

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def one(self, selector):
        """Waits until it is shown."""
        return eventually(lambda: next((each for each in self.all(selector) if each.is_displayed()), None))

    def texts(self, selector):
        code = "return [...document.querySelectorAll(arguments[0])].map((each) => each.textContent)"
        return self.driver.execute_script(code, selector)

    def fill(self, selector, text):
        # The driver cannot type an emoji.
        self.driver.execute_script("arguments[0].value = arguments[1]", self.one(selector), text)

    def set_parameters(self, text):
        self.one("#request summary").click()
        self.fill("#more", text)

    def send(self):
        self.one("#send").click()
        return self.answered()

    def answered(self):
        """Returns the error that is shown, if any."""
        eventually(lambda: self.all('#answer[aria-busy="false"]'))
        return self.texts("#error")[0]

    def complaints(self):
        """Returns script errors, files that did not load, and whatever the page's policy blocked."""
        return [each["message"] for each in self.driver.get_log("browser") if each["level"] == "SEVERE"]
