"""Formats a steering evaluation: the verdict sentence, the highlights, the diagnostics and the JSON."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pipeline.data.diagnostics import Diagnostic, InvalidImages, format_truncated_list, pluralize
from pipeline.evaluation.metrics import Status
from pipeline.report.charts import History
from pipeline.report.page import Section, Table
from pipeline.report.summary import EvaluationSummary
from pipeline.tasks.steering import figures
from pipeline.tasks.steering.calibration.rig import Rig
from pipeline.tasks.steering.evaluation import (
    MIN_METERS_TO_PASS,
    DrivingEvaluation,
    LogEvaluation,
    RankingMetric,
    RecordingEvaluation,
    Regression,
    VerdictReason,
    rank_failure_locations,
    score_throttle,
)
from pipeline.tasks.steering.external import ExternalModel, InputEvidence, InputSpec
from pipeline.tasks.steering.formatting import (
    format_calibration_issue,
    format_distance,
    format_offset,
    format_rig_difference,
    format_speed,
)
from pipeline.tasks.steering.models import SteeringModel
from pipeline.tasks.steering.sim.closed_loop import MAX_RECOVERY_FAILURE_RATE
from pipeline.tasks.steering.sim.environment import Rollout
from pipeline.tasks.steering.sim.road_edges import FALLBACK_MARGIN
from roadcraft.cli import format_command

_BRIDGE_DEFAULT_MPH = 20
_NEAR_CONSTANT_STD_RATIO = 0.15
# Below this fraction of measured edges, the verdict says what was measured instead.
_MIN_MEASURED_EDGE_FRACTION = 0.8
_VERDICT_OPENINGS = {
    Status.GOOD: "It should drive at up to {speed}",
    Status.DOUBTFUL: "It may leave the road",
    Status.UNKNOWN: "Cannot tell whether it drives",
    Status.BAD: "It will not drive",
}
_FIXED_REASONS = {
    VerdictReason.NAN_OUTPUT: "it gives no steering angle (NaN) for some frames",
    VerdictReason.CONSTANT_OUTPUT: "its steering is constant",
    VerdictReason.NO_BETTER_THAN_STRAIGHT: "it does no better than always going straight",
    VerdictReason.MODEL_DRIVEN: "a model did the recorded steering, so it may not show where the road is",
    VerdictReason.TRAINING_FRAMES: "it keeps to this road, but these are its own training frames",
    VerdictReason.GUESSED_INPUT: "the file does not say how its frames are prepared or in what units it steers",
}
_FIXED_ADVICE = {
    VerdictReason.MODEL_DRIVEN: "Evaluate it on a recording of a person's driving.",
    VerdictReason.TRAINING_FRAMES: "Evaluate it on laps that neither it nor its base model was trained on.",
    VerdictReason.TOO_MANY_INCIDENTS: "Record laps without swerves or driving off the road.",
    VerdictReason.UNFAITHFUL_VIEWS: "Only the simulator can test this model. A higher --pair_weight reduces that gap.",
}


def summarize_recording_evaluation(
    evaluation: RecordingEvaluation, extra_diagnostics: Sequence[Diagnostic] = ()
) -> EvaluationSummary:
    """Formats `evaluation`. Its worst log gives the verdict and the highlights."""
    model = evaluation.model
    logs = evaluation.logs
    worst_log = evaluation.worst_log
    highlights = _format_closed_loop_highlights(worst_log) | _format_log_highlights(worst_log)
    has_several_logs = len(logs) > 1
    names_log = has_several_logs and worst_log.status != Status.GOOD
    verdict = _format_verdict(worst_log, worst_log.log_name if names_log else None)
    if has_several_logs:
        highlights["Recording"] = f"worst of {len(logs)} ({worst_log.log_name})"
    inconclusive_names = [log.log_name for log in logs if log.is_inconclusive]
    if inconclusive_names and worst_log.status == Status.GOOD:
        verdict += f" Too little unseen driving to evaluate: {', '.join(inconclusive_names)}."

    def build_sections() -> Iterator[Section]:
        if has_several_logs:
            rows = [(log.log_name, _format_verdict(log)) for log in logs]
            yield Section("Each recording", table=Table(("Recording", "Verdict"), rows))
        yield from figures.build_log_sections(model, worst_log)
        if metric_rows := _format_secondary_metrics(worst_log):
            yield Section("Further metrics", table=Table(("Metric", "Value", "Meaning"), metric_rows))

    per_log_metrics = [
        {"log": log.log_name, "verdict": _format_verdict(log), **_serialize_verdict(log), **_serialize_totals([log])}
        for log in logs
    ]
    diagnostics = [diagnostic for log in logs for diagnostic in _diagnose_log(model, log, has_several_logs)]
    summary = EvaluationSummary(
        model_path=model.path,
        metrics={**_serialize_totals(logs), **_serialize_verdict(worst_log), "recordings": per_log_metrics},
        highlights=highlights,
        verdict=verdict,
        status=worst_log.status,
        diagnostics=[*diagnostics, *extra_diagnostics],
        invalid_images=worst_log.recording.invalid_images,
        build_sections=build_sections,
    )
    return _add_input_assumption(model, summary)


def summarize_circuit_evaluation(model: SteeringModel, evaluation: DrivingEvaluation) -> EvaluationSummary:
    """Formats an `evaluation` on built-in circuits."""
    assert evaluation.closed_loop
    assert evaluation.straight_rollout
    rollout = evaluation.closed_loop.rollout
    advice = _format_training_advice(model, evaluation.reason)
    if evaluation.reason is VerdictReason.LEAVES_ROAD:
        advice = "Train it on laps of such circuits too; `python -m pipeline.record` makes them."
    elif evaluation.reason is VerdictReason.TOO_LITTLE_DRIVING:
        advice = "Drive more laps."
    summary = EvaluationSummary(
        model_path=model.path,
        metrics={
            **_serialize_verdict(evaluation),
            "holds_up_to_mph": evaluation.passed_speed,
            "circuits": rollout.to_json(),
            "always_straight": _serialize_baseline(evaluation.straight_rollout),
        },
        highlights=_format_closed_loop_highlights(evaluation),
        verdict=_format_verdict(evaluation),
        status=evaluation.status,
        diagnostics=[Diagnostic(_format_verdict(evaluation), advice)] if advice else [],
        invalid_images=InvalidImages(),
        build_sections=lambda: figures.build_circuit_sections(model, rollout, evaluation.rig),
    )
    return _add_input_assumption(model, summary)


def format_regression(regression: Regression, rig: Rig) -> str:
    """Returns a phrase that names the deciding metric, with the new model's value and then the current one's."""
    metric, new_value, current_value = regression
    if metric is RankingMetric.DEPARTURES:
        return f"{pluralize(int(new_value), 'departure')} against {current_value}"
    if metric is RankingMetric.CLEAN_SPEED:
        new_speed = f"up to {format_speed(new_value, rig)}" if new_value else "at no speed"
        return f"clean {new_speed}, against {format_speed(current_value, rig)}"
    if metric is RankingMetric.RECOVERY_FAILURE_RATE:
        return f"no recovery from {new_value:.1%} of poses, against {current_value:.1%}"
    return f"a cross-track error of {format_offset(new_value, rig)}, against {format_offset(current_value, rig)}"


def describe_input_assumption(model: ExternalModel) -> Diagnostic:
    """Returns what preprocessing `model` was given, and on what evidence."""
    inference = model.inference
    height, width = model.input_size
    message = (
        f"{model.path} was given {_format_input_spec(inference.spec)}, at {width}x{height}, "
        f"and steered by {model.output_name!r}."
    )
    if inference.evidence is InputEvidence.STATED:
        return Diagnostic(message, "Nothing was guessed.")
    evidence = "That is usual for such a model, but no recorded steering confirms it"
    if inference.evidence is InputEvidence.STOCK_SCRIPT:
        evidence = "Udacity's stock driving script gives such a model whole RGB frames from 0 to 255"
    elif inference.concordance is not None:
        evidence = f"The recorded steering confirms that (concordance {inference.concordance:.2f} of 1)"
    if inference.alternatives:
        evidence += f"; {' and '.join(map(str, inference.alternatives))} fits that steering better"
    advice = f"If it was trained otherwise, change --model_input={inference.spec}."
    if inference.unscaled_range:
        advice = "Give its outputs at full lock too, as in --model_input=steering=LEFT..RIGHT. " + advice
    elif model.is_input_guessed:
        advice = f"For a verdict, confirm or correct that with --model_input={inference.spec}."
    return Diagnostic(f"{message} {evidence}.", advice)


def _format_input_spec(spec: InputSpec) -> str:
    text = "rows {} to {} as {} from {:g} to {:g}".format(*spec.rows, spec.color_space.upper(), *spec.value_range)
    if spec.steering_range != (-1, 1):
        text += ", with full lock at outputs of {:g} and {:g}".format(*spec.steering_range)
    return text


def _add_input_assumption(model: SteeringModel, summary: EvaluationSummary) -> EvaluationSummary:
    """For an external model, a poor result may be caused by wrong preprocessing, and the verdict must say so."""
    if not isinstance(model, ExternalModel):
        return summary
    inference = model.inference
    verdict = summary.verdict
    if inference.unscaled_range:
        verdict += " Its outputs run from {:.4g} to {:.4g}, not from -1 to 1.".format(*inference.unscaled_range)
    elif model.is_input_guessed:
        verdict += f" It was given {_format_input_spec(inference.spec)}, which no recorded steering confirms."
    elif inference.evidence is InputEvidence.RECORDED_STEERING and summary.status != Status.GOOD:
        verdict += f" That is if it takes {_format_input_spec(inference.spec)}."
    metrics = summary.metrics | {"model_input": str(inference.spec), "model_input_agreement": inference.concordance}
    diagnostics = [describe_input_assumption(model), *summary.diagnostics]
    return dataclasses.replace(summary, verdict=verdict, metrics=metrics, diagnostics=diagnostics)


def _format_verdict(evaluation: DrivingEvaluation, log_name: str | None = None) -> str:
    speed = format_speed(evaluation.passed_speed, evaluation.rig) if evaluation.passed_speed else None
    location = f" on {log_name}" if log_name else ""
    return f"{_VERDICT_OPENINGS[evaluation.status].format(speed=speed)}{location}: {_format_reason(evaluation)}."


def _format_reason(evaluation: DrivingEvaluation) -> str:
    reason = evaluation.reason
    result = evaluation.closed_loop
    rig = evaluation.rig
    if reason in _FIXED_REASONS:
        return _FIXED_REASONS[reason]
    if isinstance(evaluation, LogEvaluation) and (clause := _format_log_reason(evaluation)):
        return clause
    assert result
    if reason is VerdictReason.TOO_LITTLE_DRIVING:
        return f"it drove for only {result.rollout.seconds:.0f} s"
    if reason is VerdictReason.OSCILLATES:
        return f"it oscillates at {format_speed(result.speed, rig)} when its commands are delayed"
    if reason is VerdictReason.LEAVES_ROAD:
        count = len(result.rollout.departures)
        distance = format_distance(result.rollout.meters, rig)
        times = "once" if count == 1 else f"{count} times"
        return f"it left {_name_boundary(evaluation)} {times} in {distance} at {format_speed(result.speed, rig)}"
    if not result.faster_result:
        return f"it keeps to {_name_boundary(evaluation)}"
    if result.faster_result.rollout.departures:
        return f"any faster, it leaves {_name_boundary(evaluation)}"
    return "any faster, it oscillates"


def _format_log_reason(log: LogEvaluation) -> str | None:
    """Returns the clause for a reason that only a recording can have, and None for the others."""
    if log.calibration.uncertainty:
        return format_calibration_issue(log.calibration.uncertainty)
    if log.reason is VerdictReason.TOO_LITTLE_DRIVING:
        if any(segment.meters < log.rig.profile.min_segment_meters for segment in log.segments) or not log.segments:
            return "its segments of continuous driving are too short"
        return f"{format_distance(log.meters, log.rig)} of driving is too little"
    if log.reason is VerdictReason.TOO_MANY_INCIDENTS:
        fraction = log.incident_meters / (log.incident_meters + log.meters)
        return f"the driver swerved or was off the road for {fraction:.0%} of the way"
    if log.reason is VerdictReason.DOES_NOT_RECOVER:
        return f"it keeps to this one, but does not steer back from {log.recovery_failure_rate:.0%} of offset poses"
    if log.reason is VerdictReason.UNFAITHFUL_VIEWS and log.view_check:
        return (
            f"it responds to a lateral offset by {log.view_check.synthetic_response:.2f} on synthetic views, "
            f"but by {log.view_check.real_response:.2f} on the real side cameras"
        )
    return None


def _name_boundary(evaluation: DrivingEvaluation) -> str:
    """Names what the car's position was compared with: the road only where its edges were measured."""
    if isinstance(evaluation, LogEvaluation) and evaluation.closed_loop:
        departure_rows = np.array([step.row for step in evaluation.closed_loop.rollout.departures], int)
        is_measured = evaluation.measured_edge_fraction >= _MIN_MEASURED_EDGE_FRACTION
        if len(departure_rows):
            measured_rows = [segment.rows[:-1][segment.edges.is_measured[1:]] for segment in evaluation.segments]
            is_measured = bool(np.isin(departure_rows, np.concatenate(measured_rows)).all())
        if not is_measured:
            return "the road (or, where its edges were not found, the driver's corridor)"
    return "the road"


def _format_closed_loop_highlights(evaluation: DrivingEvaluation) -> dict[str, str]:
    result = evaluation.closed_loop
    if not (result and evaluation.straight_rollout):
        return {}
    rig = evaluation.rig
    rollout = result.rollout
    details = f"at {format_speed(result.speed, rig)}{', oscillating' if result.is_oscillating else ''}"
    details += f"; always straight: {len(evaluation.straight_rollout.departures)}"
    if isinstance(evaluation, LogEvaluation) and evaluation.incident_meters:
        details += f"; {format_distance(evaluation.incident_meters, rig)} of incidents excluded"
    return {
        "Road departures": f"{len(rollout.departures)} in {format_distance(rollout.meters, rig)} ({details})",
        "Cross-track error": f"{format_offset(rollout.cross_track_error, rig)} (mean distance from the reference line)",
    }


def _format_log_highlights(log: LogEvaluation) -> dict[str, str]:
    highlights = {}
    if log.recovery_failure_rate is not None:
        highlights["Recovery failures"] = (
            f"{log.recovery_failure_rate:.1%} (of offset poses; the limit is {MAX_RECOVERY_FAILURE_RATE:.0%})"
        )
    errors = _serialize_open_loop_errors([log])
    if errors["mse"] is not None:
        highlights["Open-loop MSE"] = f"{errors['mse']:.4f} (always straight: {errors['always_straight_mse']:.4f})"
    return highlights


def _format_secondary_metrics(log: LogEvaluation) -> list[tuple[str, str, str]]:
    """Returns the name, the value and the meaning of each metric that only the report shows."""
    rows = []
    if log.segments:
        margin = format_offset(FALLBACK_MARGIN * log.rig.camera_height, log.rig, digits=1)
        meaning = f"Elsewhere, a departure is {margin} or more from the driver's path."
        rows.append(("Road edges detected", f"{log.measured_edge_fraction:.0%}", meaning))
    if log.closed_loop:
        meaning = "The mean change of the steering per second, in closed loop."
        rows.append(("Steering rate", f"{log.closed_loop.rollout.steering_rate:.2f}", meaning))
    if check := log.view_check:
        value = f"{check.real_response:.2f} on real views, {check.synthetic_response:.2f} on synthetic ones"
        rows.append(("Side camera response", value, "The steering on the left camera minus that on the right one."))
    if throttle := score_throttle(log):
        value = f"{throttle.curve_mean:.2f} in curves, {throttle.straight_mean:.2f} on straights"
        rows.append(("Throttle", value, "The mean output. It does not affect the verdict."))
    return rows


def _diagnose_log(model: SteeringModel, log: LogEvaluation, names_log: bool) -> Iterator[Diagnostic]:
    name = log.log_name
    if advice := _format_advice(model, log):
        yield Diagnostic(_format_verdict(log, name if names_log else None), advice)
    speed = log.passed_speed
    if speed and speed < _BRIDGE_DEFAULT_MPH and not log.rig.profile.is_on_board:
        yield Diagnostic(f"On {name} it passes only up to {speed} mph.", f"Give the bridge --speed={speed}.")
    if log.has_training_frames and log.reason is not VerdictReason.TRAINING_FRAMES:
        yield Diagnostic(
            f"It was trained on frames of {name}.", "Its metrics there are optimistic, and cannot support a pass."
        )
    if log.rig_difference:
        yield Diagnostic(
            f"It was trained for another car or camera: {format_rig_difference(log.rig_difference)} in {name}.",
            "Train on this recording.",
        )
    predicted_std = log.predictions["steering"].std()
    recorded_std = log.recording.steering.std()
    if predicted_std < _NEAR_CONSTANT_STD_RATIO * recorded_std:
        yield Diagnostic(
            f"A near-constant model: on {name} its steering varies by {predicted_std:.3f}, "
            f"the driver's by {recorded_std:.3f}.",
            _format_training_advice(model, VerdictReason.CONSTANT_OUTPUT) or "",
        )


def _format_advice(model: SteeringModel, log: LogEvaluation) -> str | None:
    """Returns what to do about the verdict on `log`, or None if there is nothing to do."""
    if log.reason is VerdictReason.TOO_LITTLE_DRIVING and not log.calibration.uncertainty:
        total = format_distance(MIN_METERS_TO_PASS * log.rig.profile.longitudinal_scale, log.rig)
        shortest = format_distance(log.rig.profile.min_segment_meters, log.rig)
        return f"A verdict needs more than {total}, in segments of {shortest} or more. Record more laps."
    if log.reason is not VerdictReason.LEAVES_ROAD:
        return _FIXED_ADVICE.get(log.reason) or _format_training_advice(model, log.reason)
    locations = format_truncated_list(
        f"{location.first_line}-{location.last_line} ({pluralize(location.departure_count, 'time')})"
        for location in rank_failure_locations(log)
    )
    # The base model's own data is given again, so that fine-tuning does not drift away from it.
    flags = (
        [f"--init_from={model.path}", f"--data={log.log_name},NEW_LAPS"] if model.card else [f"--data={log.log_name}"]
    )
    return (
        f"It fails most at lines {locations}, which the report shows. Record more laps there, then: "
        f"`{format_command('pipeline.train', *flags)}`."
    )


def _format_training_advice(model: SteeringModel, reason: VerdictReason) -> str | None:
    """Returns flags that differ from those that `model` was trained with, for the reasons that training can fix."""
    if reason.status not in (Status.DOUBTFUL, Status.BAD):
        return None
    card = model.card
    if not card:
        return "Check --model_input, or train a new model with `python -m pipeline.train`."
    gains = card.gains
    epochs = _format_longer_training_flags(card.history)
    if reason is VerdictReason.NAN_OUTPUT:
        return "Train again with a tenth of its --learning_rate."
    gains_by_flag = {"side_correction": gains.side_correction, "yaw_correction": gains.yaw_correction}
    lower_gain_flags = [f"--{name}={0.7 * gain:.2g}" for name, gain in gains_by_flag.items() if gain]
    if reason is VerdictReason.OSCILLATES and lower_gain_flags:
        return f"Train again with {' '.join(lower_gain_flags)}."
    if reason is VerdictReason.DOES_NOT_RECOVER:
        return (
            f"Train again on more laps, with {epochs} --side_correction={max(0.14, 1.3 * gains.side_correction):.2g} "
            f"--yaw_correction={max(1.8, 1.15 * gains.yaw_correction):.2g}."
        )
    return f"Check the data with `python -m pipeline.describe`, and train again with {epochs}."


def _format_longer_training_flags(history: History) -> str:
    """Returns the flags that train for twice as many epochs as `history` has."""
    # Early stopping ends a run only after an epoch that is not the best, and would end a longer one there too.
    may_stop_early = history[-1]["validation_loss"] > min(metrics["validation_loss"] for metrics in history)
    return f"--epochs={2 * len(history)}{' --patience=0' if may_stop_early else ''}"


def _serialize_verdict(evaluation: DrivingEvaluation) -> dict[str, Any]:
    speed = evaluation.passed_speed
    values: dict[str, Any] = {"holds_up_to_mph": speed}
    if speed and evaluation.rig.profile.is_scale_normalized:
        values = {"holds_up_to_mph": None, "holds_up_to_pace": round(speed / evaluation.rig.nominal_speed, 2)}
    if result := evaluation.closed_loop:
        values["trial"] = {
            "mph": result.speed,
            "metres": round(result.rollout.meters),
            "excused_metres": 0,
            "departures": len(result.rollout.departures),
            "weaves": result.is_oscillating,
            "departure_places": [step.location for step in result.rollout.departures],
        }
    if not isinstance(evaluation, LogEvaluation):
        return values
    if evaluation.closed_loop:
        values["trial"] |= {
            "excused_metres": round(evaluation.incident_meters),
            "measured_edge_fraction": round(evaluation.measured_edge_fraction, 3),
            "failure_locations": [location._asdict() for location in rank_failure_locations(evaluation)],
        }
    if evaluation.recovery_failure_rate is not None:
        values["no_recovery_share"] = round(evaluation.recovery_failure_rate, 4)
    if check := evaluation.view_check:
        values["view_check"] = {**check._asdict(), "ratio": check.ratio, "is_faithful": check.is_faithful}
    if throttle := score_throttle(evaluation):
        values["throttle"] = throttle._asdict()
    return values


def _serialize_totals(logs: Sequence[LogEvaluation]) -> dict[str, Any]:
    """Returns the metrics of `logs` taken together."""
    values: dict[str, Any] = {"rows": sum(len(log.recording) for log in logs), **_serialize_open_loop_errors(logs)}
    episodes = [episode for log in logs if log.closed_loop for episode in log.closed_loop.rollout.episodes]
    if episodes:
        baselines = [episode for log in logs if log.straight_rollout for episode in log.straight_rollout.episodes]
        values |= {"replay": Rollout(episodes).to_json(), "always_straight": _serialize_baseline(Rollout(baselines))}
    return values


def _serialize_open_loop_errors(logs: Sequence[LogEvaluation]) -> dict[str, float | None]:
    predicted = np.concatenate([log.predictions["steering"] for log in logs])
    recorded = np.concatenate([log.recording.steering for log in logs])
    errors = {
        "mse": np.mean((predicted - recorded) ** 2),
        "mae": np.mean(np.abs(predicted - recorded)),
        "always_straight_mse": np.mean(recorded**2),
        "always_straight_mae": np.mean(np.abs(recorded)),
        "predicted_deviation": predicted.std(),
    }
    return {name: float(value) if np.isfinite(value) else None for name, value in errors.items()}


def _serialize_baseline(rollout: Rollout) -> dict[str, Any]:
    return {name: value for name, value in rollout.to_json().items() if name != "intervention_places"}
