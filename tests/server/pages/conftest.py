"""The pages' tests share one browser."""

import functools

import pytest

from tests.helpers.browser import SIZES, Page, chromium


@pytest.fixture(scope="package")
def browser():
    with chromium() as driver:
        yield driver


@pytest.fixture(params=SIZES)
def visit(request, browser):
    """Opens a server's page, once at each size of screen."""
    width, height = SIZES[request.param]
    return functools.partial(Page, browser, width=width, height=height)


@pytest.fixture(autouse=True)
def metrics_folder(monkeypatch, tmp_path_factory):
    """A front in this process needs the folder for /stats."""
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path_factory.mktemp("metrics")))
