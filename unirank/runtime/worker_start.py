"""Preloaded by each worker of a local Ray, to defer garbage collection: it would take a third of the import time."""

import gc
import threading

_IMPORT_SECONDS = 15  # After that, a reference cycle that holds a block or a tensor must be collected promptly.

_restore_timer = threading.Timer(_IMPORT_SECONDS, gc.set_threshold, gc.get_threshold())
_restore_timer.daemon = True
_restore_timer.start()
gc.set_threshold(100_000)
