"""What a request means: the registry of pipelines, admission, shapes and sessions."""
