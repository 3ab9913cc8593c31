"""This drives headless Chromium on the pages of a server under test."""

import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from tests.support import eventually

FLAGS = (
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync", "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)  # fmt: skip
MARKUP = "<img src=x onerror=alert(1)> </pre><script>alert(2)</script>"
SIZES = {"desktop": (1200, 800), "phone": (390, 664)}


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
        self.driver, self.width = driver, width
        # A new tab has neither the key nor the drafts of the test before.
        driver.switch_to.new_window("tab")
        tab = driver.current_window_handle
        for other in set(driver.window_handles) - {tab}:
            driver.switch_to.window(other)
            driver.close()
        driver.switch_to.window(tab)
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600}
        driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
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

    def value(self, selector):
        return self.one(selector).get_property("value")

    def choose_model(self, name):
        Select(self.one("#models")).select_by_value(name)
        self.one("#send")

    def give_key(self, key):
        self.one("[type=password]").send_keys(key, Keys.ENTER)

    def in_view(self, selector):
        """Says whether all of it is on the screen."""
        code = "const box = arguments[0].getBoundingClientRect(); return box.top >= 0 && box.bottom <= innerHeight"
        return self.driver.execute_script(code, self.one(selector))

    def fits(self):
        """Says whether the page needs no scrolling sideways. A phone would zoom out instead, and widen its window."""
        return self.driver.execute_script("return document.documentElement.scrollWidth") <= self.width

    def set_parameters(self, text):
        if not self.all("#parameters[open]"):
            self.one("#parameters summary").click()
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
