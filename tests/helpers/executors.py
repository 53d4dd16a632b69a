"""A `TrialExecutor` without Ray, whose step results are given by the test."""

from ectsearch.runs.directory import acquire_run
from ectsearch.search.controller import SearchController
from ectsearch.search.executor import LatencyResult, StepResult
from ectsearch.search.journal import Journal
from ectsearch.search.samplers import SearchSampler
from tests.helpers.search import SAMPLE_DATASET

COST = {"latency_us": 30.0, "parameters": 1}
SETUP = object()  # the result of a first step that measures COST for every architecture
WORKER_LOSS = object()


class FakeExecutor:
    """Answers the steps of every trial with `results`: a list, or a function of the `TrialSpec` that returns one.

    It starts up to `slot_count` trials before it reports any of their results.
    """

    def __init__(self, results=(), slot_count=1):
        self.get_results = results if callable(results) else lambda spec: results
        self.slot_count = slot_count

    def start(self, log_directory, on_starting):
        pass

    def run_trials(self, controller, log_directory=None):
        while not controller.is_finished():
            running = []
            while len(running) < self.slot_count and controller.has_pending_trial():
                trial, spec = controller.start_trial()
                running.append((trial, spec, self.get_results(spec)))
            for trial, spec, results in running:
                remaining_results = iter(results)
                while _report_result(controller, trial, spec, next(remaining_results)):
                    pass


def _report_result(controller, trial, spec, result):
    if result is WORKER_LOSS:
        controller.process_worker_loss(trial, "ActorDiedError: node lost")
        return False
    if result is SETUP:
        result = StepResult(latency=LatencyResult("CPU", dict.fromkeys(spec.latency_request.trial_configs, COST)))
    return controller.process_result(trial, result)


def run_controller(directory, config, results, trial_count=5, deadline=None):
    """Run or resume a search on a `FakeExecutor`, and return each trial's state, epoch count and reason."""
    with acquire_run(directory, config, SAMPLE_DATASET) as run:
        journal = Journal(run, "trials")
        controller = SearchController(run, journal, SearchSampler(config, trial_count), run.write_trial, deadline)
        FakeExecutor(results).run_trials(controller)
    return [(trial.state, trial.epoch_count, trial.reason) for trial in journal.trials]
