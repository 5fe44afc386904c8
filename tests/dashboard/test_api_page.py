"""/docs in a real browser: each form is sent as it is offered, to a server with a token."""

import pytest

from tests.dashboard.browsing import TOKEN, expect

pytestmark = pytest.mark.host

WITHOUT_EXAMPLE = "get_failure", "restore_state"  # They need a failure, or a lost session.
NEVER_ENDS = "stream_failures"


@pytest.fixture(scope="module")
def page(browser, server):
    small = {"width": 640, "height": 480}  # Painting is most of the cost.
    with browser.new_page(viewport=small, reduced_motion="reduce") as page:
        page.goto(f"{server.url}/docs")
        page.get_by_role("button", name="Authorize").first.click()
        page.locator(".modal-ux input").fill(TOKEN)
        page.locator(".modal-ux button.authorize").click()
        page.locator(".modal-ux .btn-done").click()
        yield page


def open_form(page, operation):
    form = page.locator(f".opblock[id$='-{operation}']")
    form.locator(".opblock-summary-control").dispatch_event("click")
    form.locator(".responses-wrapper").wait_for()  # The examples are filled in by then.
    return form


def execute(page, form):
    with page.expect_response(lambda it: it.request.resource_type == "fetch") as response:
        form.locator(".execute").click()
    form.locator(".opblock-summary-control").dispatch_event("click")
    return response.value


def test_every_example_succeeds_from_top_to_bottom(page, server):
    expect(page.locator(".opblock").first).to_be_visible()
    ids = page.locator(".opblock").evaluate_all("forms => forms.map(form => form.id)")
    offered = [id.rpartition("-")[2] for id in ids]
    paths = server.get("/openapi.json")["paths"].values()
    assert sorted(offered) == sorted(it["operationId"] for path in paths for it in path.values())

    failed = {}
    for operation in offered:
        if operation not in (*WITHOUT_EXAMPLE, NEVER_ENDS):
            response = execute(page, open_form(page, operation))
            if not response.ok:
                failed[operation] = response.text()
        if operation == "delete_pipeline":
            assert execute(page, open_form(page, "submit_pipeline")).status == 201
    assert failed == {}


def test_the_replay_form_steps_the_session_that_its_body_names(page, server):
    execute(page, open_form(page, "submit_pipeline"))
    before = server.get("/v1/pipelines/tally/state")
    form = open_form(page, "replay")
    form.locator("textarea").fill('{"inputs": {"x": [21]}, "session": "bob"}')
    assert execute(page, form).ok
    assert server.get("/v1/pipelines/tally/state", session="bob")["state"] == {"total": [42]}
    assert server.get("/v1/pipelines/tally/state") == before
