"""The dashboard in a real browser, against a real server."""

import re
from itertools import combinations

import pytest

from tests.deploy.programs import program
from tests.harness import AXPY, Server

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

pytestmark = pytest.mark.host

TOKEN = "a-token-for-the-dashboard"
MARKUP = "<img src=x onerror=alert(1)>"
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    chromium = program("chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dashboard")
    with Server(folder, "--device", "software", env={"GRAPHREEL_TOKEN": TOKEN}) as running:
        yield running


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Sign in").click()


@pytest.fixture(scope="module")
def page(browser, server):
    """Signed in. It must raise no error, and ask nothing of any other host."""
    page = browser.new_page(viewport={"width": 1400, "height": 900})
    errors, urls = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(server.url)
    sign_in(page, "wrong")
    expect(page.get_by_text("That token is wrong")).to_be_visible()
    sign_in(page, TOKEN)
    expect(page.locator("#health")).to_have_text("Ready")
    yield page
    page.close()
    assert errors == []
    assert [url for url in urls if not url.startswith(server.url) or TOKEN in url] == []


def open_failure(page, response):
    page.locator("#failures button", has_text=response.json()["detail"]).first.click()
    return page.locator("#failure")


def test_devices_and_pipelines_keep_up_with_the_server(server, page):
    expect(page.locator(".device")).to_contain_text(server.device()["name"])
    name = server.submit(AXPY | {"name": "counted"})
    row = page.locator("#pipelines tr", has_text=name)
    row.click()
    expect(page.locator("#pipeline")).to_contain_text("Not captured yet")
    page.get_by_role("button", name="Draw").click()
    expect(page.locator(".node.kernel")).to_contain_text("axpy")

    for _ in range(7):
        server.replay(name, {"x": [1]})
    time = re.compile(r"[\d.]+ [µm]?s")
    expect(row.locator("td:nth-child(n+4)")).to_have_text([time, time, "7", "0"])
    page.get_by_label("Filter pipelines").fill("other")
    expect(row).to_have_count(0)
    page.get_by_label("Filter pipelines").clear()
    expect(row).to_have_count(1)
    server.http.delete(f"/v1/pipelines/{name}")
    expect(row).to_have_count(0)


def test_a_fault_shows_its_source_line_and_marks_its_step(server, page):
    good = AXPY["steps"][0]
    overrun = good | {"name": "too-far", "threads": "n + 1", "args": ["a", "x", "y", "n + 1"]}
    name = server.submit(AXPY | {"steps": [good, overrun, good]})
    card = open_failure(page, server.post(name, {"x": [1, 2]}))
    expect(card.locator(".marked")).to_contain_text("y[i] = a * x[i] + 1")
    expect(page.locator(".node.kernel")).to_have_count(3)
    expect(page.locator(".node.failing")).to_contain_text("too-far")


def test_diagnostics_show_their_line_and_markup_stays_text(server, page):
    source = AXPY["source"].replace("a * x[i] + 1;", f"b; // {MARKUP}")
    response = server.http.post("/v1/pipelines", json=AXPY | {"source": source})
    card = open_failure(page, response)
    expect(card.locator("figcaption")).to_contain_text('source.cu:4 identifier "b" is undefined')
    expect(card.locator(".marked")).to_contain_text(MARKUP)

    card = open_failure(page, server.http.post("/v1/pipelines", json=AXPY | {MARKUP: 1}))
    expect(card).to_contain_text(MARKUP)
    expect(page.locator("main img")).to_have_count(0)

    page.locator("#failure-counts button", has_text="NvrtcCompilation").click()
    expect(page.locator("#failures strong")).to_have_text(["NvrtcCompilation"])
    page.locator("#failure-counts [aria-pressed=true]").click()
    expect(page.locator("#failures")).to_contain_text("Validation")


def test_a_graph_is_drawn_whole_with_bodies_inside_their_conditionals(server, page):
    inner = {"if": "go", "steps": [{"fill": "a", "value": 2}], "else": [{"fill": "b", "value": 3}]}
    name = server.submit(
        {
            "inputs": {"start": "int32[1]"},
            "buffers": {"go": "int32"},
            "outputs": {"a": "int32[4]", "b": "int32[4]", "c": "int32[1]"},
            "steps": [
                {"copy": "start", "to": "go"},
                {"copy": "start", "to": "c"},
                {"while": "go", "steps": [inner, {"fill": "go", "value": 0}]},
            ],
        }
    )
    graph = server.get(f"/v1/pipelines/{name}/graph")
    page.locator("#pipelines tr", has_text=name).click()
    expect(page.locator(".node")).to_have_count(len(graph["nodes"]))
    expect(page.locator(".edge")).to_have_count(len(graph["edges"]))
    expect(page.locator(".conditional .conditional .node")).to_have_count(2)
    boxes = page.locator(".node:not(.conditional) > rect").evaluate_all(
        "rects => rects.map(rect => rect.getBoundingClientRect().toJSON())"
    )
    for a, b in combinations(boxes, 2):
        apart = (a["right"] <= b["left"] or b["right"] <= a["left"]) or (
            a["bottom"] <= b["top"] or b["bottom"] <= a["top"]
        )
        assert apart, (a, b)


def test_it_says_when_the_server_is_away_and_catches_up(server, page):
    server.stop()
    expect(page.locator("#health")).to_have_text("Unreachable")
    server.flags += ["--port", str(server.port)]
    server.start()
    server.http.post("/v1/pipelines", json=AXPY | {"after-restart": 1})
    expect(page.locator("#health")).to_have_text("Ready")
    expect(page.locator("#failures")).to_contain_text("after-restart")
