"""Python runs this file when it starts, if its folder is on PYTHONPATH. So these reach every process of a run."""

import gc
import os

if os.environ.get("CUDA_REHEARSAL"):
    import rehearsal.start

    rehearsal.start.install()
else:
    gc.set_threshold(700, 10, 1000)  # full collections take a sixth of the time of importing torch and transformers

if os.environ.get("REACHED_LINES"):
    import reached_lines

    reached_lines.record_in(os.environ["REACHED_LINES"])
