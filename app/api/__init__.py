"""The ASGI application's parts: access, limits, routes and problems."""
