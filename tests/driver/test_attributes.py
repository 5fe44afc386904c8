"""Programmatic, cooperative and cluster launches, and virtual memory, on any device."""

import pytest

from gpu.driver.interface import PAGE, Memset
from gpu.driver.status import Status
from tests.driver.rig import refused


@pytest.fixture
def hopper(driver):
    if driver.info.arch < 90:
        pytest.skip("needs sm_90")


def early(work):
    return work._replace(programmatic=True)


def test_a_captured_edge_is_programmatic_only_from_a_kernel(rig, driver, hopper):
    x, graph, nodes = rig.ints(0), rig.new_graph(), []
    driver.begin_capture(rig.stream, graph)
    for work in Memset(x, 1, 4, 1), early(rig.affine(x, 2, 0)), early(rig.affine(x, 3, 1)):
        driver.enqueue(rig.stream, work)
        nodes += driver.capture_tail(rig.stream)
    driver.end_capture(rig.stream)
    assert driver.edges(graph) == {(*nodes[:2],): "ordinary", (*nodes[1:],): "programmatic"}
    rig.replay(rig.instantiate(graph))
    assert rig.read(x) == [7]


def test_programmatic_nodes_take_patches_and_updates(rig, driver, hopper):
    x = rig.ints(1)
    graph, nodes = rig.chain(rig.affine(x, 1, 1), early(rig.affine(x, 2, 0)))
    executable = rig.instantiate(graph)
    driver.patch(executable, nodes[1], rig.affine(x, 5, 0))
    rig.replay(executable)
    assert driver.update(executable, rig.chain(rig.affine(x, 1, 2), early(rig.affine(x, 3, 0)))[0])
    rig.replay(executable)
    driver.set_node(nodes[1], rig.affine(x, 7, 0))
    assert (rig.read(x), driver.edges(graph)) == ([36], {(*nodes,): "programmatic"})
    with refused(Status.INVALID_VALUE):
        rig.chain(Memset(x, 0, 4, 1), early(rig.affine(x, 1, 1)))


def test_a_cooperative_grid_must_fit_on_the_device(rig, driver):
    blocks, x = driver.info.multiprocessors, rig.ints([0] * 1024)
    kernel = rig.kernel("count_blocks", x, grid=blocks)._replace(cooperative=True)
    rig.run(kernel)
    rig.replay(rig.instantiate(rig.chain(kernel)[0]))
    assert rig.read(x + 4, blocks) == [2 * blocks] * blocks
    with refused(Status.COOPERATIVE_LAUNCH_TOO_LARGE):
        rig.run(kernel._replace(grid=(100_000, 1, 1)))


def test_clusters_must_divide_the_grid(rig, hopper):
    x = rig.ints([1] * 6)
    kernel = rig.kernel("affine", x, 2, 0, 6, grid=6)._replace(cluster=(2, 1, 1))
    rig.run(kernel)
    rig.replay(rig.instantiate(rig.chain(kernel)[0]))
    assert rig.read(x, 6) == [4] * 6
    with refused(Status.INVALID_CLUSTER_SIZE):
        rig.run(kernel._replace(cluster=(4, 1, 1)))


def test_mapping_and_unmapping_wait_for_no_kernel(rig, driver):
    with rig.blocked(rig.new_stream()):
        start = driver.reserve(2 * PAGE)
        driver.map(start + PAGE, PAGE)
        x = driver.carve(start + PAGE + 256, 4)
        rig.run(Memset(x, 5, 4, 1))
        driver.protect(start + PAGE, PAGE)
        assert rig.read(x) == [5]
        driver.discard(x)
        driver.unmap(start + PAGE, PAGE)
        driver.unreserve(start, 2 * PAGE)
