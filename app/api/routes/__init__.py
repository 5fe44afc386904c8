"""The routes that go through FastAPI, by topic."""
