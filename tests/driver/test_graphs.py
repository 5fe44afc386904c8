"""Execs, patches, updates and conditional nodes, on any device."""

from contextlib import ExitStack

import pytest

from gpu.driver.interface import Memcpy, Memset
from gpu.driver.status import Status
from tests.driver.rig import refused


def add_test(rig, graph, after, x, limit, *, loop, bodies=1):
    """Adds `while (*x < limit)` or `if (*x < limit)`. Returns the node, its bodies and the test."""
    condition = rig.driver.create_condition(graph)
    test = rig.kernel("set_if_below", condition, x, limit)
    setter = rig.driver.add_node(graph, after, test)
    node, owned = rig.driver.add_conditional(graph, [setter], condition, loop=loop, bodies=bodies)
    return node, owned, test


def test_an_exec_is_a_snapshot_that_outlives_its_graph(rig, driver):
    x = rig.ints(1)
    graph, (node,) = rig.chain(rig.affine(x, 2, 0), graph=driver.create_graph())
    executable = rig.instantiate(graph)
    driver.set_node(node, rig.affine(x, 0, 0))
    driver.destroy_graph(graph)
    rig.replay(executable, times=10)
    assert rig.read(x) == [1024]


def test_a_patch_changes_each_kind_of_node(rig, driver):
    x, y = rig.ints(0, 0), rig.ints(0, 0)
    graph, nodes = rig.chain(Memset(x, 1, 4, 2), rig.affine(x, 2, 0), Memcpy(y, x, 4))
    executable = rig.instantiate(graph)
    changes = Memset(x, 5, 4, 2), rig.kernel("affine", x, 3, 1, 2, block=2), Memcpy(y + 4, x + 4, 4)
    for node, work in zip(nodes, changes, strict=True):
        driver.patch(executable, node, work)
    rig.replay(executable)
    assert rig.read(y, 2) == [0, 16]
    rig.replay(rig.instantiate(graph))
    assert rig.read(y, 2) == [2, 16]


def test_a_patch_may_change_the_function(rig, driver):
    x = rig.ints(0)
    graph, (first, last) = rig.chain(rig.affine(x, 0, 0), rig.affine(x, 2, 0))
    executable = rig.instantiate(graph)
    driver.patch(executable, first, rig.kernel("store_sum", x, 1, 2, 3, 4, 5))
    driver.patch(executable, last, rig.affine(x, 3, 0))
    rig.replay(executable)
    assert rig.read(x) == [45]


@pytest.mark.parametrize("behind_a_long_kernel", [False, True])
def test_queued_launches_keep_their_values(rig, driver, behind_a_long_kernel):
    log, (gate, mapped) = rig.ints([0] * 4), rig.pinned()
    graph, (node,) = rig.chain(rig.kernel("append", log, 0))
    executable = rig.instantiate(graph)
    if behind_a_long_kernel:
        driver.enqueue(rig.stream, rig.kernel("wait_for", mapped))
    for value in (5, 6, 7):
        driver.patch(executable, node, rig.kernel("append", log, value))
        driver.launch(executable, rig.stream)
    gate[0] = 1
    assert rig.read(log, 4) == [3, 5, 6, 7]


def test_a_patch_must_fit_its_node(rig, driver):
    x, y = rig.ints(0), rig.ints(0)
    graph, (node,) = rig.chain(Memcpy(x, y, 4))
    executable = rig.instantiate(graph)
    _, (stranger,) = rig.chain(Memcpy(x, y, 4))
    for target, work in (node, Memset(x, 0, 4, 1)), (stranger, Memcpy(y, x, 4)):
        with refused(Status.INVALID_VALUE):
            driver.patch(executable, target, work)


def test_an_exec_never_overlaps_itself(rig, driver):
    x, first = rig.ints(0), rig.new_stream()
    executable = rig.instantiate(rig.chain(rig.affine(x, 1, 1))[0])
    with rig.blocked(first):
        driver.launch(executable, first)
        driver.launch(executable, rig.stream)
        assert not driver.is_idle(rig.stream)
    assert rig.read(x) == [2]


def test_a_destroyed_exec_finishes(rig, driver):
    x = rig.ints(0)
    executable = driver.instantiate(rig.chain(rig.affine(x, 1, 1))[0])
    with rig.blocked(rig.stream):
        driver.launch(executable, rig.stream)
        driver.destroy_exec(executable)
    assert rig.read(x) == [1]


def test_an_update_takes_another_graphs_parameters(rig, driver):
    old, new = rig.empty(4, freeing := ExitStack()), rig.ints(0)
    graph, (_, node) = rig.chain(Memset(old, 1, 4, 1), rig.affine(old, 2, 0))
    executable = rig.instantiate(graph)
    freeing.close()
    other, _ = rig.chain(Memset(new, 2, 4, 1), rig.affine(new, 3, 0), graph=driver.create_graph())
    assert driver.update(executable, other)
    driver.destroy_graph(other)
    rig.replay(executable)
    assert rig.read(new) == [6]
    driver.patch(executable, node, rig.affine(new, 4, 0))
    rig.replay(executable)
    assert rig.read(new) == [8]


def test_an_update_from_its_own_graph_undoes_a_patch(rig, driver):
    x = rig.ints(1)
    graph, (node,) = rig.chain(rig.affine(x, 2, 0))
    executable = rig.instantiate(graph)
    driver.patch(executable, node, rig.affine(x, 0, 0))
    assert driver.update(executable, graph)
    rig.replay(executable)
    assert rig.read(x) == [2]


def test_an_update_that_does_not_fit_changes_nothing(rig, driver):
    x = rig.ints(1)
    zero = rig.affine(x, 0, 0)
    graph, nodes = rig.chain(rig.affine(x, 2, 0), rig.affine(x, 3, 0))
    executable = rig.instantiate(graph)
    unordered, _ = rig.chain(zero, graph=rig.chain(zero)[0])
    grown, _ = rig.chain(zero, graph=graph, after=nodes[-1:])
    for other in rig.chain(zero)[0], rig.chain(zero, Memset(x, 0, 4, 1))[0], unordered, grown:
        assert not driver.update(executable, other)
    rig.replay(executable)
    assert rig.read(x) == [6]


@pytest.mark.parametrize(("start", "end"), [(0, 1000), (999, 1000), (1005, 1005)])
def test_a_while_node_tests_before_each_round(rig, driver, start, end):
    x, graph = rig.ints(start), rig.new_graph()
    node, (body,), test = add_test(rig, graph, [], x, 1000, loop=True)
    rig.chain(rig.affine(x, 1, 1), test, graph=body)
    rig.chain(rig.affine(x, -1, 0), graph=graph, after=[node])
    assert driver.nodes(graph)[node] == "conditional"
    assert list(driver.nodes(body).values()) == ["kernel", "kernel"]
    rig.replay(rig.instantiate(graph))
    assert rig.read(x) == [-end]


@pytest.mark.parametrize(
    ("bodies", "start", "end"), [(1, 1, 11), (1, 7, 7), (2, 1, 11), (2, 7, 107)]
)
def test_an_if_node_runs_one_body_at_most(rig, bodies, start, end):
    x, graph = rig.ints(start), rig.new_graph()
    _, owned, _ = add_test(rig, graph, [], x, 5, loop=False, bodies=bodies)
    for body, step in zip(owned, (10, 100), strict=False):
        rig.chain(rig.affine(x, 1, step), graph=body)
    rig.replay(rig.instantiate(graph))
    assert rig.read(x) == [end]


def test_conditionals_nest_and_an_update_reaches_into_them(rig, driver):
    i, j, total, graph = rig.ints(0), rig.ints(0), rig.ints(0), rig.new_graph()
    _, start = rig.chain(Memset(i, 0, 4, 1), graph=graph)
    _, (outer,), outer_test = add_test(rig, graph, start, i, 3, loop=True)
    _, reset = rig.chain(Memset(j, 0, 4, 1), graph=outer)
    node, (inner,), inner_test = add_test(rig, outer, reset, j, 4, loop=True)
    _, (add, *_) = rig.chain(rig.affine(total, 1, 1), rig.affine(j, 1, 1), inner_test, graph=inner)
    rig.chain(rig.affine(i, 1, 1), outer_test, graph=outer, after=[node])
    executable = rig.instantiate(graph)
    rig.replay(executable)
    assert rig.read(total) == [12]
    driver.set_node(add, rig.affine(total, 1, 100))
    assert driver.update(executable, graph)
    rig.replay(executable)
    assert rig.read(total) == [1212]


def test_set_node_changes_copies_and_fills(rig, driver):
    x, y = rig.ints(0), rig.ints(0, 0)
    graph, (fill, copy) = rig.chain(Memset(x, 1, 4, 1), Memcpy(y, x, 4))
    executable = rig.instantiate(graph)
    driver.set_node(fill, Memset(x, 9, 4, 1))
    driver.set_node(copy, Memcpy(y + 4, x, 4))
    assert driver.update(executable, graph)
    rig.replay(executable)
    assert rig.read(y, 2) == [0, 9]


def test_a_condition_starts_each_launch_at_zero(rig, driver):
    x, graph = rig.ints(0), rig.new_graph()
    condition = driver.create_condition(graph)
    node, (body,) = driver.add_conditional(graph, [], condition, loop=False, bodies=1)
    rig.chain(rig.affine(x, 1, 1), graph=body)
    rig.chain(rig.kernel("set_if_below", condition, x, 99), graph=graph, after=[node])
    rig.replay(rig.instantiate(graph), times=3)
    assert rig.read(x) == [0]


def test_a_condition_needs_a_node(rig, driver):
    graph, _ = rig.chain(rig.affine(rig.ints(0), 1, 1))
    driver.create_condition(graph)
    with refused(Status.INVALID_VALUE) as caught:
        driver.instantiate(graph)
    assert caught.value.call == "cuGraphInstantiateWithParams"


def test_a_graph_with_conditionals_has_one_exec_at_a_time(rig, driver):
    x, graph = rig.ints(0), rig.new_graph()
    _, (body,), _ = add_test(rig, graph, [], x, 1, loop=False)
    rig.chain(rig.affine(x, 1, 1), graph=body)
    first = driver.instantiate(graph)
    with refused(Status.NOT_SUPPORTED):
        driver.instantiate(graph)
    driver.destroy_exec(first)
    rig.replay(rig.instantiate(graph))
    assert rig.read(x) == [1]
