"""Where and when a job runs: queues, lanes, the graph cache, workers and recovery."""
