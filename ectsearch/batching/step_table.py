"""Per-step inputs and outputs in device memory, so that consecutive CUDA graph replays need no host copies."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from ectsearch.device.streams import QueueLimit, upload_rows

MAX_STEP_COUNT = 64


class StepTable:
    """Buffers on `device` with one row per step, and a cursor that selects the current row.

    A step calls `read_input` for each input, and then `write_output`, which advances the cursor.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.queue_limit = device, QueueLimit(device)
        self.cursor = torch.zeros(1, dtype=torch.long, device=device)
        self.inputs: dict[str, Tensor] = {}
        self.outputs: Tensor | None = None

    def run_steps(self, inputs: Mapping[str, np.ndarray], run_step: Callable[[int], None]) -> Tensor:
        """Run one step per row of `inputs`, uploading at most `MAX_STEP_COUNT` rows at a time.

        Args:
            inputs: Arrays [step_count, ...] by name.
            run_step: Runs the step with the given index.

        Returns:
            The outputs of the steps, [step_count, ...].
        """
        step_count, outputs = len(next(iter(inputs.values()))), []
        for start in range(0, step_count, MAX_STEP_COUNT):
            stop = min(start + MAX_STEP_COUNT, step_count)
            for name, values in inputs.items():
                (rows,) = upload_rows([values[start:stop]], self.device)
                if name not in self.inputs:
                    self.inputs[name] = rows.new_zeros(MAX_STEP_COUNT, *rows.shape[1:])
                self.inputs[name][: stop - start].copy_(rows)
            self.cursor.zero_()
            for step in range(start, stop):
                run_step(step)
            assert self.outputs is not None
            outputs.append(self.outputs[: stop - start].clone())
            self.queue_limit.wait_for_earlier_work()
        return torch.cat(outputs)

    def get_state(self) -> list[Tensor]:
        """Return the tensors that a step writes."""
        return [self.cursor] if self.outputs is None else [self.cursor, self.outputs]

    def read_input(self, name: str) -> Tensor:
        """Return the current row of the input `name`."""
        return self.inputs[name].index_select(0, self.cursor)[0]

    def write_output(self, output: Tensor) -> None:
        """Write `output` to the current row, and advance the cursor."""
        if self.outputs is None:  # in the first step, which is never captured
            self.outputs = output.new_zeros(MAX_STEP_COUNT, *output.shape)
        self.outputs.index_copy_(0, self.cursor, output[None])
        self.cursor += 1
