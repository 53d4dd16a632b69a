"""Progress messages of a search."""

from ectsearch.cli import display
from ectsearch.runs.trials import Trial


def test_repeated_trial_update_is_logged_once(monkeypatch):
    messages = []
    monkeypatch.setattr(display.logger, "info", lambda template, *values: messages.append(template % values))
    trial = Trial(0, {}, 0, "auc")
    with display.display_progress(live_table=False) as observe:
        for auc in (0.8, 0.9):
            trial.history.append({"auc": auc})
            observe(trial)
            observe(trial)
    assert messages == ["trial 0, epoch 1: auc=0.8000", "trial 0, epoch 2: auc=0.9000"]
