"""Keeps a thread that builds a large pipeline from pausing the thread that serves replays."""

import gc
import sys

_GIL_TURN = 0.0002


def shorten_pauses() -> None:
    sys.setswitchinterval(_GIL_TURN)
    # A full collection stops every thread for as long as the heap is large, and a build sets off
    # several to no purpose: plans have no cycles. So young ones stay small, and full ones rare.
    gc.set_threshold(5_000, 1, 500)
