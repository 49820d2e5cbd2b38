"""What a command does before it imports JAX."""

import atexit
import gc

GC_THRESHOLD = 100_000  # allocations


def defer_garbage_collection() -> None:
    """Importing and tracing make a million objects that stay alive. Scanning them, also at exit, would be wasted."""
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)
