"""What a server says of itself in /metrics, and what /proc says of its processes."""

from pathlib import Path


def gauge(server, name):
    lines = server.http.get("/metrics").text.splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"{name} "))


def queued(server):
    return gauge(server, "graphreel_queue_depth")


def pinned(server):
    return gauge(server, "graphreel_pinned_bytes")


def parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])


def descendants(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for task in tasks for child in task.read_text().split()]
    return children + [further for child in children for further in descendants(child)]
