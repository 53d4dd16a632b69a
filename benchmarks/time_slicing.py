"""Runs processes in alternating time slices, so that drift in a shared machine's speed affects them equally."""

import contextlib
import time

import psutil


def _call_if_running(process_method):
    with contextlib.suppress(psutil.NoSuchProcess):
        process_method()


@contextlib.contextmanager
def suspend_process_tree(root_process):
    """Suspend `root_process` and all of its descendants, including Ray's processes, until the context exits."""
    with contextlib.ExitStack() as resume_stack:
        for process in [root_process, *root_process.children(recursive=True)]:
            _call_if_running(process.suspend)
            resume_stack.callback(_call_if_running, process.resume)
        yield


class TimeSlicedProcess(contextlib.AbstractContextManager):
    """A newly started `process` that is suspended between its time slices, and terminated when the context exits.

    Attributes:
        elapsed_seconds: The total duration of the time slices.
        has_exited: Whether the process has exited.
    """

    def __init__(self, process):
        self.process, self.elapsed_seconds, self.has_exited = process, 0.0, False
        self._resume_stack = contextlib.ExitStack()

    def run_time_slice(self, seconds):
        """Resume the process for at most `seconds`, then suspend it unless it has exited."""
        if self.has_exited:
            return
        self._resume_stack.close()
        start_time = time.perf_counter()
        try:
            exit_code = self.process.wait(seconds)
            assert exit_code == 0, f"{self.process} exited with code {exit_code}"
            self.has_exited = True
        except psutil.TimeoutExpired:
            self._resume_stack.enter_context(suspend_process_tree(self.process))
        self.elapsed_seconds += time.perf_counter() - start_time

    def __exit__(self, *_):
        self._resume_stack.close()
        _call_if_running(self.process.terminate)
