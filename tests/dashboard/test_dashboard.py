"""The dashboard in a real browser, against a real server."""

import re
import signal
from itertools import combinations

import pytest

import graphreel
from tests.dashboard.browsing import TOKEN, expect, sign_in
from tests.harness import AXPY, eventually

pytestmark = pytest.mark.host

MARKUP = "<img src=x onerror=alert(1)>"
WIDE, NARROW = {"width": 1280, "height": 900}, {"width": 390, "height": 800}
LOOPS = {
    "source": """
        __global__ void add(float* y) { y[0] += 1; }
        __global__ void slow(float* y) { for (int i = 0; i < 3000000; i++) y[0] = y[0] / 3 + 1; }
        __global__ void check(float* y, int i) { y[i == 617 ? 99 : 0] += 1; }""",
    "inputs": {"x": "float32[n]"},
    "outputs": {"y": "float32[1]"},
}


def launch(kernel, *args):
    return {"kernel": kernel, "grid": 1, "block": 1, "args": ["y", *args]}


@pytest.fixture(scope="module")
def tab(browser, server):
    """Signed in. It must raise no error, and ask nothing of any other host."""
    page = browser.new_page()
    errors, urls = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on(
        "console",
        lambda line: (
            re.search("(Type|Reference)Error: (?!Failed to fetch)", line.text)
            and errors.append(line.text)
        ),
    )
    page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
    page.goto(server.url)
    sign_in(page, "wrong")
    expect(page.get_by_text("That token is wrong")).to_be_visible()
    sign_in(page, TOKEN)
    expect(page.locator("#health")).to_have_text("Ready")
    yield page
    page.close()
    assert errors == []
    assert [url for url in urls if not url.startswith(server.url) or TOKEN in url] == []


@pytest.fixture
def page(tab, server):
    tab.set_viewport_size(WIDE)
    tab.goto(f"{server.url}/#")
    return tab


@pytest.fixture(scope="module")
def crowd(server):
    """1,000 failures over 205 pipelines. The oldest is the only one of `crowd-0`."""
    counts = [1, 9, *[5] * 198, *[0] * 5]
    with graphreel.Client(server.url, token=TOKEN) as client:
        for number, count in enumerate(counts):
            pipeline = client.submit(AXPY, name=f"crowd-{number}")
            wrong = [{f"wrong_{number}_{each}": [1]} for each in range(count)]
            list(pipeline.map(wrong, return_errors=True))


def open_failure(page, response):
    page.locator(f"#failures a[href$='{response.json()['failure_id']}']").click()
    return page.locator("#failure")


def open_pipeline(page, name):
    page.locator("#pipelines").get_by_role("link", name=name, exact=True).click()
    expect(page.locator("#name")).to_have_text(name)


def draw(page, values, button="Draw"):
    page.get_by_label("Dims and scalars").fill(values)
    page.get_by_role("button", name=button).click()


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
    expect(row.locator("td:nth-child(n+3)")).to_have_text([time, time, "\N{EN DASH}", "7", "0"])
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

    page.locator("#failure-filters button", has_text="NvrtcCompilation").click()
    expect(page.locator("#failures strong")).to_have_text(["NvrtcCompilation"])
    page.locator("#failure-filters [aria-pressed=true]").click()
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
    open_pipeline(page, name)
    expect(page.locator(".node:not(.branch)")).to_have_count(len(graph["nodes"]))
    expect(page.locator(".edge")).to_have_count(len(graph["edges"]))
    expect(page.locator(".conditional > text:first-of-type")).to_have_text(["while", "if"])
    branches = page.locator(".conditional .conditional .branch")
    expect(branches.locator("> text")).to_have_text(["then", "else"])
    expect(branches.locator(".node > text:first-of-type")).to_have_text(["a", "b"])
    boxes = page.locator(".node:not(.conditional, .branch) > rect").evaluate_all(
        "rects => rects.map(rect => rect.getBoundingClientRect().toJSON())"
    )
    for a, b in combinations(boxes, 2):
        apart = (a["right"] <= b["left"] or b["right"] <= a["left"]) or (
            a["bottom"] <= b["top"] or b["bottom"] <= a["top"]
        )
        assert apart, (a, b)


def test_a_failure_is_drawn_on_the_version_that_had_it(server, page):
    def put(document):
        return server.http.put("/v1/pipelines/mended", json=document)

    put(AXPY | {"source": AXPY["source"].replace("y[i] =", "y[i + 9] =")})
    fault = server.post("mended", {"x": [1]})
    put(AXPY)
    card = open_failure(page, fault)
    expect(card.locator(".marked")).to_contain_text("y[i + 9]")
    expect(page.locator(".node.failing")).to_have_count(1)
    expect(page.locator("#versions option:checked")).not_to_contain_text("current")

    page.get_by_label("Version").select_option(index=0)
    expect(card).to_be_hidden()
    draw(page, "n=5")
    expect(page.locator(".node.kernel:not(.failing)")).to_have_count(1)

    server.replay("mended", {"x": [1]})
    refused = put(AXPY | {"steps": [AXPY["steps"][0] | {"args": ["a"]}]})
    assert refused.json()["step"] == fault.json()["step"]
    open_failure(page, refused)
    expect(page.locator("#notice")).to_contain_text("refused")
    expect(page.locator(".node.kernel:not(.failing)")).to_have_count(1)


def test_an_open_card_follows_a_replay_a_replace_and_a_delete(server, page):
    open_pipeline(page, name := server.submit(AXPY | {"name": "followed"}))
    server.replay(name, {"x": [1, 2, 3]})
    expect(page.locator("#caption")).to_contain_text("at n=3")
    server.http.put(f"/v1/pipelines/{name}", json=AXPY | {"outputs": {"y": "float32[2 * n]"}})
    expect(page.locator("#declarations")).to_contain_text("float32[2 * n]")

    total = server.get("/v1/failures/summary")["total"]
    draw(page, "m = 4")
    expect(page.locator("#caption")).to_contain_text("'m' is not a dim")
    assert server.get("/v1/failures/summary")["total"] == total

    server.http.delete(f"/v1/pipelines/{name}")
    expect(page.locator("#pipeline")).to_be_hidden()
    expect(page.locator("#notice")).to_contain_text(name)


def test_a_repeat_is_folded_to_the_round_that_failed(server, page):
    inner = {"repeat": 2, "steps": [launch("add")]}
    loop = {"repeat": "n", "as": "i", "steps": [inner, launch("check", "i")]}
    # The failure is picked before the page's counters have heard of the capture.
    page.route(re.compile("/v1/devices"), lambda route: route.abort())
    expect(page.locator("#health")).to_have_text("Unreachable")
    name = server.submit(LOOPS | {"steps": [loop, inner]})
    open_failure(page, server.post(name, {"x": [0] * 700}))
    expect(page.locator(".node.kernel > text:first-of-type")).to_have_text(["add", "check", "add"])
    page.unroute_all()
    repeats = page.locator(".repeat > text")
    expect(repeats).to_contain_text(["700", "round 617", "2", "/steps/0/steps/0", "2", "/steps/1"])
    expect(page.locator(".failing")).to_have_text(re.compile("check.*failed", re.S))
    expect(page.locator(".edge")).to_have_count(4)


def test_a_fused_kernel_shows_its_statements_and_the_failure_of_any(server, page):
    statements = ["t = x[ids]", "y = 2 * t"]
    inputs = {"x": "float32[m]", "ids": "int32[n]"}
    steps = [{"compute": statement} for statement in statements]
    name = server.submit({"inputs": inputs, "outputs": {"y": "float32[n]"}, "steps": steps})
    open_failure(page, server.post(name, {"x": [1], "ids": [5]}))
    expect(page.locator(".failing > text:not(.kind)")).to_have_text(statements)


def test_a_profile_shades_each_step_by_its_time_over_all_rounds(server, page):
    steps = [launch("add"), {"repeat": 3, "steps": [launch("slow")]}]
    inputs = {"x": "float32[n + 1, 2]", "w": "int32[n]", "a": "int32"}
    open_pipeline(page, server.submit(LOOPS | {"inputs": inputs, "steps": steps}))
    with page.expect_response("**/replay") as reply:
        draw(page, "n=3", "Profile")
    times = [entry["us"] for entry in reply.value.json()["profile"] if entry["kernel"] == "slow"]
    slow = page.locator(".timed", has_text="slow")
    expect(slow).to_have_css("--heat", "1")
    shown = re.search(r"([\d.]+) ms", slow.text_content())[1]
    assert (len(times), float(shown)) == (3, pytest.approx(sum(times) / 1000, 0.01))
    add = page.locator(".timed", has_text="add")
    assert float(add.evaluate("node => node.style.getPropertyValue('--heat')")) < 1


def test_batch_sizes_are_shown(server, page):
    doubling = {"steps": [{"compute": "y = 2 * x"}], "batch": {"dim": "n", "max": 8}}
    name = server.submit({key: AXPY[key] for key in ("inputs", "outputs")} | doubling)
    open_pipeline(page, name)
    with graphreel.Client(server.url, token=TOKEN) as client:
        sizes = [result.batched for result in client.pipeline(name).map([{"x": [1]}] * 200)]
    launches = round(sum(1 / size for size in sizes))
    mean = page.locator("#pipelines .selected [data-key=batch]")
    expect(mean).to_have_text(f"{int(2000 / launches + 0.5) / 10:g}")
    expect(page.locator("#batches")).to_contain_text(f"Batches of 1{sizes.count(1)}")


def test_latency_is_of_the_last_minute_only(server, browser):
    name = server.submit(AXPY | {"name": "idle"})
    server.replay(name, {"x": [1]})
    with browser.new_page() as page:
        page.clock.install()
        page.goto(server.url)
        sign_in(page, TOKEN)
        median = page.locator("#pipelines tr", has_text=name).locator("[data-key=p50]")
        expect(median).to_have_text("\N{EN DASH}")
        server.replay(name, {"x": [1]})
        expect(median).to_contain_text("s")
        page.clock.fast_forward("01:01")
        expect(median).to_have_text("\N{EN DASH}")


def test_one_failure_among_a_thousand_is_reached_in_every_way(server, page, crowd):
    [oldest] = server.get("/v1/failures", pipeline="crowd-0")["failures"]
    details = page.locator("#failures .detail")
    open_pipeline(page, "crowd-0")
    expect(details).to_have_text([oldest["detail"]])
    page.go_back()
    expect(details).to_have_count(50)
    for text in ("wrong_0_0", "nowhere", oldest["failure_id"]):
        page.get_by_label("Search failures").fill(text)
        expect(details).to_have_text([] if text == "nowhere" else [oldest["detail"]])
    page.get_by_label("Search failures").clear()

    expected = [each["detail"] for each in server.get("/v1/failures", limit=150)["failures"]]
    expect(details).to_have_text(expected[:50])
    for button, first in (("Older", 50), ("Older", 100), ("Newer", 50), ("Newer", 0)):
        page.get_by_role("button", name=button).click()
        expect(details).to_have_text(expected[first : first + 50])

    page.goto(f"{server.url}/#failure={oldest['failure_id']}")
    page.reload()
    expect(page.locator("#failure")).to_contain_text(oldest["detail"])


def test_the_table_is_whole_and_sorts(server, page, crowd):
    names = page.locator("#pipelines a")
    expect(names).to_have_count(len(server.get("/v1/pipelines", limit=1000)["pipelines"]))
    page.locator("th", has_text="Failures").click()
    expect(names.first).to_have_text("crowd-1")
    page.locator("th", has_text="Failures").click()
    expect(names.last).to_have_text("crowd-1")


@pytest.mark.parametrize("target", ["#failures a", "#pipelines a", "#failure-filters button"])
def test_the_focus_stays_while_failures_arrive(server, page, crowd, target):
    page.reload()
    page.locator("th", has_text="Failures").click()
    (focused := page.locator(target).nth(0)).focus()
    element = focused.element_handle()
    name = f"crowd-{len(target)}"
    for _ in range(50 + len(target)):  # More than a page, and enough to head the table.
        last = server.post(name, {"x": "text"}).json()["failure_id"]
    expect(page.locator("#failures a").first).to_have_attribute("href", f"#failure={last}")
    expect(page.locator("#pipelines a").first).to_have_text(name)
    assert element.evaluate("element => element === document.activeElement")


def test_a_phone_shows_the_failures_column_and_the_card_that_is_tapped(server, page, crowd):
    page.set_viewport_size(NARROW)
    header = page.locator("th", has_text="Failures")
    header.scroll_into_view_if_needed()
    expect(header).to_be_in_viewport(ratio=1)
    assert page.locator("table").evaluate("it => it.scrollWidth <= it.parentNode.clientWidth")
    assert page.evaluate("document.documentElement.scrollWidth") == NARROW["width"]
    page.locator("#failures a").first.click()
    expect(page.locator("#failure")).to_be_in_viewport(ratio=0.99)


def test_a_tapped_card_is_shown_though_a_refresh_overtakes_its_reading(page, crowd):
    page.set_viewport_size(NARROW)
    expect(page.locator("#failure")).to_be_hidden()
    held = []
    with page.route(re.compile(r"/v1/failures/[0-9a-f]+\?"), lambda route: held.append(route)):
        page.locator("#failures a").first.click()
        eventually(lambda: page.wait_for_timeout(50) or len(held) > 1)
        for route in held:
            with page.expect_response(route.request.url):
                route.continue_()
            page.wait_for_timeout(100)
    expect(page.locator("#failure")).to_be_in_viewport(ratio=0.99)


def test_a_mistyped_address_loses_its_filter_and_says_what_is_missing(server, page):
    page.goto(f"{server.url}/#code=Nothing&failure=no/such")
    expect(page).not_to_have_url(re.compile("Nothing"))
    expect(page.locator("#notice")).to_contain_text("there is no")


def test_a_partial_list_says_so(page):
    def without_database(route):
        route.fulfill(json=route.fetch().json() | {"partial": True})

    expect(page.locator("#partial")).to_be_hidden()
    with page.route("**/v1/failures?*", without_database):
        expect(page.locator("#partial")).to_be_visible()
    expect(page.locator("#partial")).to_be_hidden()


@pytest.mark.parametrize(
    ("link", "text"),
    [("API", "Submit Pipeline"), ("Errors", "GraphLaunch"), ("Metrics", "graphreel_ready 1")],
)
def test_the_links_work_on_a_server_with_a_token(page, link, text):
    page.get_by_role("link", name=link, exact=True).click()
    expect(page.locator("body")).to_contain_text(text)


def test_it_says_when_the_server_is_away_and_catches_up(server, page):
    expect(page.locator("#health")).to_have_text("Ready")
    server.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#health")).to_have_text("Not answering")
    finally:
        server.process.send_signal(signal.SIGCONT)
    server.stop()
    expect(page.locator("#health")).to_have_text("Unreachable")
    server.flags += ["--port", str(server.port)]
    server.start()
    server.http.post("/v1/pipelines", json=AXPY | {"after-restart": 1})
    expect(page.locator("#health")).to_have_text("Ready")
    expect(page.locator("#failures")).to_contain_text("after-restart")
