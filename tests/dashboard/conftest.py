import pytest

from tests.deploy.programs import program
from tests.harness import Server


@pytest.fixture(scope="module")
def browser():
    from tests.dashboard.browsing import QUIET, playwright

    chromium = program("chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    from tests.dashboard.browsing import TOKEN

    flags = "--device", "software", "--allow-faults"
    with Server(tmp_path_factory.mktemp("dashboard"), *flags, env={"GRAPHREEL_TOKEN": TOKEN}) as it:
        yield it
