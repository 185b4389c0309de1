import re

import pytest
from playwright.sync_api import expect

from tests.viewer.kit import chromium

expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as each:
        yield each


@pytest.fixture
def page(browser):
    """A test fails if the page throws, breaks its policy, runs MARKUP or asks for anything but the viewer."""
    page, problems = browser.new_page(), []
    page.set_default_timeout(90_000)
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: re.search("Policy|Trusted", message.text) and problems.append(message.text))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or problems.append(request.url))
    yield page
    assert page.evaluate("window.broken") is None
    page.close()
    assert not problems
