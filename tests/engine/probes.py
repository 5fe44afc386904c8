"""What a server says of itself in /metrics."""


def gauge(server, name):
    lines = server.http.get("/metrics").text.splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"{name} "))


def queued(server):
    return gauge(server, "graphreel_queue_depth")


def pinned(server):
    return gauge(server, "graphreel_pinned_bytes")
