"""From the socket to the engine: connections, access, limits and routes."""
