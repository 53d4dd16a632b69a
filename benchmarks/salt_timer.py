"""A Lightning callback for `benchmarks.salt_gn2`. It runs in Salt's environment, and imports nothing of ectsearch."""

import json
import time
from pathlib import Path

from lightning import Callback


class StepTimer(Callback):
    """Writes the CPU seconds of each training step, which include loading its batch, to `path` as a JSON list."""

    def __init__(self, path: str):
        self._path = Path(path)
        self._durations = []
        self._start_time = 0.0

    def on_train_epoch_start(self, trainer, module):
        self._start_time = time.process_time()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        end_time = time.process_time()
        self._durations.append(end_time - self._start_time)
        self._start_time = end_time

    def on_train_end(self, trainer, module):
        self._path.write_text(json.dumps(self._durations))
