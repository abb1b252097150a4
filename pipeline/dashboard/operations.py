"""The functions that run in a worker. They call the same jobs as the commands, and return picklable values."""

import gc
import importlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pipeline import export
from pipeline.dashboard.model_listing import format_export_label, get_report_url
from pipeline.dashboard.timeline import Analysis, LineRange, LogPredictions
from pipeline.dashboard.worker import send_progress
from pipeline.dashboard.workspace import compute_id
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.report.page import Page
from pipeline.report.summary import build_comparison_table
from pipeline.tasks import jobs
from pipeline.tasks.registry import find_task_for_data, parse_recipe
from pipeline.tasks.steering.calibration.rig import SIMULATOR_RIG
from pipeline.tasks.steering.config import CalibrationConfig
from pipeline.tasks.steering.data.recording import CENTER
from pipeline.tasks.steering.dataset import load_dataset
from pipeline.tasks.steering.evaluation import evaluate_on_recordings, rank_failure_locations
from pipeline.tasks.steering.models import SteeringExport
from pipeline.tasks.steering.report import summarize_recording_evaluation
from pipeline.tasks.steering.sim.track import record_laps
from pipeline.training.progress import Phase, RunProgress, observe_progress
from pipeline.training.result import Outcome
from roadcraft.filesystem import create_temp_directory
from roadcraft.flags import format_arguments, parse_flags
from roadcraft.tensorflow_setup import import_tensorflow
from serving import repository

_PRELOADED_MODULES = ("pipeline.training.run", "pipeline.tasks.steering.task", "serving.server.models")
_WARM_UP_LAP_COUNT = 0.1
# Each phase's description, and the range of the progress bar that it covers.
_PHASE_PROGRESS = {
    Phase.TRAINING: ("Training", 0.1, 0.7),
    Phase.EXPORTING: ("Exporting", 0.7, 0.8),
    Phase.EVALUATING: ("Evaluating in closed loop", 0.8, 0.88),
    Phase.PUBLISHING: ("Comparing with the live model", 0.88, 0.95),
    Phase.REPORTING: ("Writing the report", 0.95, 1.0),
}


class Operation(NamedTuple):
    """A type of job.

    Attributes:
        name: Its name in the page.
        module: The command that does the same.
        function: Takes that command's arguments.
    """

    name: str
    module: str
    function: Callable[[Sequence[str]], Any]


class RecordingPredictions(NamedTuple):
    """A model's evaluation on one recording."""

    summary: dict[str, Any]
    logs: list[LogPredictions]
    failures: list[LineRange]


class _WarmUpFinishedError(Exception):
    """Ends the run that only warms the process up."""


def warm_up_trainer(base_export: Path | None) -> None:
    """Imports TensorFlow and, given `base_export`, compiles the augmentation that fine-tuning it will use.

    That takes one step on a few generated frames. Its files are temporary, and nothing is exported.
    """
    import_tensorflow(has_small_ops=True)
    for module in _PRELOADED_MODULES:
        importlib.import_module(module)
    gc.freeze()
    if not base_export:
        return

    def stop_after_first_step(progress: RunProgress) -> None:
        if progress.fraction:
            raise _WarmUpFinishedError

    directory = create_temp_directory()
    record_laps(directory / "laps", SIMULATOR_RIG, circuit_count=2, lap_count=_WARM_UP_LAP_COUNT)
    arguments = format_arguments(
        init_from=base_export,
        data=[directory / "laps"],
        run_dir=directory,
        export_dir=directory,
        measure_rig=False,
        samples_per_epoch=1,
    )
    with suppress(_WarmUpFinishedError), observe_progress(stop_after_first_step):
        jobs.train(parse_recipe(arguments))
    gc.collect()


def train_model(arguments: Sequence[str]) -> dict[str, Any]:
    """Runs `pipeline.train` with the command-line `arguments`."""

    def forward_progress(progress: RunProgress) -> None:
        description, start, end = _PHASE_PROGRESS[progress.phase]
        early_result = _serialize_outcome(progress.outcome) if progress.outcome else None
        send_progress(description, start + progress.fraction * (end - start), early_result)

    send_progress("Reading the data", 0.02)
    try:
        with observe_progress(forward_progress):
            outcome = jobs.train(parse_recipe(arguments))
    finally:
        gc.collect()  # The run's graphs and cached images are in reference cycles.
    assert outcome  # Only a cluster's other workers return None.
    return _serialize_outcome(outcome) | {"report": get_report_url(outcome.run_folder)}


def _serialize_outcome(outcome: Outcome) -> dict[str, Any]:
    return _serialize_summary(outcome.summary) | {
        "published_as": format_export_label(outcome.version) if outcome.published else None,
        "objection": outcome.objection,
        "model_id": compute_id(outcome.run_folder / repository.RUN_EXPORT_NAME),
    }


def compare_models(arguments: Sequence[str]) -> dict[str, Any]:
    """Runs `pipeline.evaluate` with the command-line `arguments`."""
    send_progress("Evaluating")
    results = jobs.evaluate(parse_flags(jobs.EvaluateConfig(), arguments))
    report = results[-1].report
    return {
        "models": [
            {"label": format_export_label(Path(result.facts["model"])), **_serialize_summary(result.summary)}
            for result in results
        ],
        "rows": build_comparison_table([result.summary for result in results]).rows,
        "report": get_report_url(report.parent if report else None),
    }


def convert_model(arguments: Sequence[str]) -> None:
    """Runs `pipeline.export` with the command-line `arguments`."""
    send_progress("Converting")
    export.main(parse_flags(export.ExportConfig(), arguments))


def predict_recording(arguments: Sequence[str]) -> RecordingPredictions:
    """Evaluates one steering export as `pipeline.evaluate` does with `arguments`, and keeps each row's outputs."""
    send_progress("Evaluating in closed loop")
    config = parse_flags(jobs.EvaluateConfig(), arguments)
    model = SteeringExport(ExportedModel(repository.resolve_export(config.model[0])))
    dataset = load_dataset(config.data, CalibrationConfig()).select_usable()
    evaluation = evaluate_on_recordings(model, dataset.select_reference())
    return RecordingPredictions(
        _serialize_summary(summarize_recording_evaluation(evaluation).build_summary_page()),
        # The evaluation omits corrections, whose predictions show what the model has learned from them.
        [
            LogPredictions(log_name, log.line_number, model.predict(log.images[:, CENTER]))
            for log_name, log, _ in dataset.iterate_logs()
        ],
        [
            LineRange(log.log_name, location.first_line, location.last_line, "the model left the road")
            for log in evaluation.logs
            for location in rank_failure_locations(log)
        ],
    )


TRAIN = Operation("train", "pipeline.train", train_model)
COMPARE = Operation("compare", "pipeline.evaluate", compare_models)
CONVERT = Operation("convert", "pipeline.export", convert_model)
PREDICT = Operation("predict", "pipeline.evaluate", predict_recording)


def find_task_name(sources: Sequence[str]) -> str:
    """Returns the value of --task for `sources`, the items of --data."""
    return find_task_for_data(sources).name


def analyze_recording(data_path: Path) -> Analysis:
    """Calibrates a recording and finds its incidents, as `pipeline.describe` does, but in its marked rows too."""
    dataset = load_dataset([str(data_path)], CalibrationConfig(), keeps_marked_rows=True)
    recording = dataset.recording
    incidents = []
    for incident in dataset.incidents:
        lines = recording.line_number[incident.rows]
        log_name = recording.log_name[incident.peak_row]
        incidents.append(LineRange(log_name, int(lines.min()), int(lines.max()), incident.type.value))
    return Analysis(recording.rigs, incidents)


def _serialize_summary(page: Page) -> dict[str, Any]:
    return {
        "verdict": page.verdict,
        "status": page.status.value,
        "highlights": page.highlights,
        "findings": [str(diagnostic) for diagnostic in page.diagnostics],
    }
