"""Admission, lanes, state and the supervision of workers: what every way in calls."""
