"""Plan to captured graph to replay: the code that runs in a worker process."""
