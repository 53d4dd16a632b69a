"""Tables of paired metric differences between models that were tested on the same jets."""

from collections.abc import Iterable, Iterator
from functools import cache

from ectsearch.evaluation.binary_tasks import get_binary_task, project_to_binary_task
from ectsearch.evaluation.estimates import Estimate, get_decimal_count
from ectsearch.evaluation.objective import RejectionMetric
from ectsearch.evaluation.roc import list_backgrounds
from ectsearch.report.blocks import NOT_APPLICABLE, TableBlock
from ectsearch.report.bootstrap import (
    CONFIDENCE_LEVEL,
    RESAMPLE_COUNT,
    ResampledMetric,
    resample_auc,
    resample_r2,
    resample_rejection,
)
from ectsearch.report.evaluated_models import EvaluatedModel
from ectsearch.report.evaluation_tables import METRIC_LABELS, format_rejection_label

BOOTSTRAP_NOTE = (
    f"Each interval is computed from {RESAMPLE_COUNT:,} bootstrap resamples of the test jets, identical for both "
    "models. A difference is significant if its interval excludes zero. The intervals cover only the finite test "
    "sample, not the variation between training seeds or the difference between this sample and real data. For models "
    f"with equal performance, about 1 row in {1 / (1 - CONFIDENCE_LEVEL):.0f} is significant by chance."
)


def build_difference_table(title: str, model_pairs: Iterable[tuple[EvaluatedModel, EvaluatedModel]]) -> TableBlock:
    """Build the table `title` with the differences in AUC and rejections, or in R², of each of `model_pairs`.

    The models of a pair must have the same signal or the same regression target.
    """

    @cache
    def resample_model_auc(model: EvaluatedModel, background: str) -> ResampledMetric:
        scores = model.test_scores
        return resample_auc(project_to_binary_task(scores, get_binary_task(scores.task, background)))

    @cache
    def resample_model_rejection(model: EvaluatedModel, metric: RejectionMetric) -> ResampledMetric:
        return resample_rejection(model.test_scores, metric)

    def iter_rows(first: EvaluatedModel, second: EvaluatedModel) -> Iterator[list[str]]:
        second_backgrounds = list_backgrounds(second.test_scores)
        common_backgrounds = [name for name in list_backgrounds(first.test_scores) if name in second_backgrounds]
        task, has_same_dataset = first.test_scores.task, first.dataset.fingerprint == second.dataset.fingerprint
        if has_same_dataset and task.regression_target:
            yield _format_row(METRIC_LABELS["r2"], resample_r2(first.test_scores), resample_r2(second.test_scores))
            return
        if not has_same_dataset or not common_backgrounds:
            yield [*[NOT_APPLICABLE] * 3, "Not compared: different test jets"]
            return
        background = common_backgrounds[-1]  # The combined background if both models have it.
        label = f"AUC, {task.classes[0]} vs. {background}"
        yield _format_row(label, resample_model_auc(first, background), resample_model_auc(second, background))
        second_rejections = second.evaluation.quality.rejections
        for metric, first_rejection in first.evaluation.quality.rejections.items():
            if metric not in second_rejections:
                continue
            label = format_rejection_label(metric)
            if isinstance(first_rejection, Estimate) and isinstance(second_rejections[metric], Estimate):
                yield _format_row(
                    label, resample_model_rejection(first, metric), resample_model_rejection(second, metric)
                )
            else:
                yield [label, *[NOT_APPLICABLE] * 2, "Not measured: too few mistagged jets"]

    header = ["A", "B", "Metric", "A − B", f"{CONFIDENCE_LEVEL:.0%} interval", "Result"]
    rows = [[first.name, second.name, *row] for first, second in model_pairs for row in iter_rows(first, second)]
    return TableBlock(title, header, rows, BOOTSTRAP_NOTE)


def _format_row(label: str, first: ResampledMetric, second: ResampledMetric) -> list[str]:
    difference = first.compute_difference(second)
    format_spec = f"+.{get_decimal_count((difference.high - difference.low) / 2)}f"
    interval = f"{difference.low:{format_spec}} to {difference.high:{format_spec}}"
    better_model = "A" if difference.low > 0 else "B"
    result = f"Significant: {better_model} is better" if difference.is_significant else "Not significant"
    return [label, format(difference.value, format_spec), interval, result]
