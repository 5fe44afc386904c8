"""The HTTP protocol class for uvicorn: replays skip ASGI, and all else goes to the application."""
