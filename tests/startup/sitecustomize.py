"""Every Python process that a test starts runs this first.

Importing TorchRec makes a million objects. Looking for garbage among them, then and at the exit, takes a third of the
time of a short job.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
