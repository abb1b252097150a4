"""Migrates stored model cards to the current format.

Before format 3, the architecture existed only as flag strings, and the class names, the calibration and the data set's
statistics only as constants in the graph. This module is the only code that recovers them from there.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from serving import messages

_StoredCard = dict[str, Any]

# Format 1 supported one frame size, and stored the rest of the rig as flags.
_FORMAT_1_FRAME = {"width": 320, "height": 160, "bonnet_row": 136}
_FORMAT_1_RIG_FLAGS = "focal_length horizon_row camera_height left_camera right_camera wheelbase full_lock"
# Formats 1 and 2 divided by the data set's standard deviation plus this value.
_STD_EPSILON = 0.004
# Formats 1 and 2 stored a steering model's status only as the start of its verdict.
_STATUS_BY_VERDICT_PREFIX = {
    "It should drive": "good",
    "It may leave the road": "doubtful",
    "Cannot tell": "unknown",
    "Too little driving to tell": "unknown",
    "It will not drive": "bad",
}


def migrate_card(card: _StoredCard, export: Path) -> _StoredCard:
    """Returns `card`, the parsed card.json of `export`, in the current format.

    Raises:
        KeyError, ValueError, OSError: If the card or the graph lacks a value that the current format stores.
    """
    if card["format"] == 1:
        card = _migrate_format_1(card)
    if card["format"] == 2:
        card = _migrate_format_2(card, export)
    return card


def _migrate_format_1(card: _StoredCard) -> _StoredCard:
    migrated = card | {"format": 2}
    if card["task"] != "steering":
        return migrated
    flags = _parse_flags(card)
    return migrated | {
        "rig": _FORMAT_1_FRAME | {name: float(flags[name]) for name in _FORMAT_1_RIG_FLAGS.split()},
        "outputs": 1,
        "full_scale": 1.0,
        "throttle_range": None,
        "path_step_metres": None,
        "on_board": False,
        "generated": card["data"] == ["builtin"],
    }


def _migrate_format_2(card: _StoredCard, export: Path) -> _StoredCard:
    flags = _parse_flags(card)
    architecture = {
        "network": flags["network"],
        "widths": _parse_integers(flags["widths"]),
        "pool_after": _parse_integers(flags["pool_after"]),
        "window_side": int(flags["window_side"]),
        "dropout": float(flags["dropout"]),
    }
    preprocessing: dict[str, Any] = {
        "input_size": _parse_integers(flags["input_size"]),
        "colour": flags["colour"],
        "scaling": _find_exported_scaling(card),
    }
    if preprocessing["scaling"] == "dataset":
        preprocessing |= _read_dataset_statistics(export)
    migrated = card | {"format": 3, "architecture": architecture, "preprocessing": preprocessing}
    if card["task"] == "steering":
        gain_names = ("side_correction", "side_stiffening", "yaw_correction")
        migrated["gains"] = {name: float(flags.get(name, 0)) for name in gain_names}
        for prefix, status in _STATUS_BY_VERDICT_PREFIX.items():
            if (card.get("verdict") or "").startswith(prefix):
                migrated["tone"] = status
    elif card["task"] == "signs":
        migrated |= _read_classifier_constants(export)
    return migrated


def _parse_flags(card: _StoredCard) -> dict[str, str]:
    return dict(flag.removeprefix("--").partition("=")[::2] for flag in card["flags"])


def _parse_integers(text: str) -> list[int]:
    return [int(item) for item in text.split(",") if item]


def _find_exported_scaling(card: _StoredCard) -> str:
    """Returns --scaling as it was in the stage that contains the exported epoch."""
    flags = _parse_flags(card)
    stages = [flag.removeprefix("--stage=") for flag in card["flags"] if flag.startswith("--stage=")]
    if not stages:
        return flags["scaling"]

    def get_stage_value(stage: str, name: str) -> str:
        return [flags[name], *re.findall(rf"(?<!\S)--?{name}(?:=|\s+)(\S+)", stage)][-1]

    losses = [metrics["validation_loss"] for metrics in card["history"]]
    epoch = losses.index(min(losses)) if flags["export_from"] == "best" else len(losses) - 1
    # The stages were scaled so that their epochs sum to --epochs.
    stage_lengths = [int(get_stage_value(stage, "epochs")) for stage in stages]
    position = ((epoch + 1) * sum(stage_lengths) - 1) // max(1, int(flags["epochs"]))
    for stage, length in zip(stages, stage_lengths, strict=True):
        if position < length:
            return get_stage_value(stage, "scaling")
        position -= length
    raise ValueError(f"its history has {len(losses)} epochs, but its flags have --epochs={flags['epochs']}")


def _read_dataset_statistics(export: Path) -> dict[str, float]:
    """Finds `(images - mean) / (std + epsilon)` in the graph."""
    for nodes in _read_graph_functions(export):
        for division in nodes.values():
            subtraction = _get_input(nodes, division, 0) if division.op == "RealDiv" else None
            if subtraction is None or subtraction.op != "Sub":
                continue
            mean = _get_scalar_operand(nodes, subtraction)
            divisor = _get_scalar_operand(nodes, division)
            if mean is not None and divisor is not None:
                return {"dataset_mean": mean, "dataset_std": divisor - _STD_EPSILON}
    raise ValueError("its flags have --scaling=dataset, but saved_model.pb has no mean and standard deviation")


def _read_classifier_constants(export: Path) -> _StoredCard:
    """Finds the "ranking" signature: `softmax(logits / temperature)`, the class names and the confidence threshold."""
    for nodes in _read_graph_functions(export):
        softmax = nodes.get("Softmax")
        division = _get_input(nodes, softmax, 0) if softmax else None
        vectors = [tensor for tensor in map(_get_constant, nodes.values()) if tensor and tensor.tensor_shape.dim]
        name_lists = [tensor.string_val for tensor in vectors if tensor.string_val]
        thresholds = [tensor.float_val[0] for tensor in vectors if tensor.float_val]
        if division and division.op == "RealDiv" and name_lists and thresholds:
            class_count = next(tensor.tensor_shape.dim[0].size for tensor in vectors if tensor.string_val)
            names = [name.decode() for name in name_lists[0]]
            # A TensorProto may omit trailing values that repeat the last one.
            names += names[-1:] * min(class_count - len(names), 2**16)
            return {
                "class_names": names,
                "outputs": len(names),
                "temperature": _get_scalar_operand(nodes, division),
                "sure_above": thresholds[0],
            }
    raise ValueError("saved_model.pb has no class names")


def _read_graph_functions(export: Path) -> Iterator[dict[str, Any]]:
    """Yields each function of the export's graph as its nodes by name. Nothing in the graph is run."""
    try:
        saved_model = messages.SavedModel.FromString((export / "saved_model.pb").read_bytes())
    except DecodeError:
        raise ValueError("saved_model.pb, which holds a part of this card, is corrupt") from None
    for meta_graph in saved_model.meta_graphs:
        for function in meta_graph.graph_def.library.function:
            yield {node.name: node for node in function.node_def}


def _get_input(nodes: dict[str, Any], node: Any, index: int) -> Any:
    """Returns the node that produces input `index` of `node`, or None for a function argument."""
    return nodes.get(node.input[index].partition(":")[0]) if index < len(node.input) else None


def _get_constant(node: Any) -> Any:
    """Returns the tensor of a Const node, and None for any other."""
    if node is None or node.op != "Const":
        return None
    return next((attribute.value.tensor for attribute in node.attr if attribute.key == "value"), None)


def _get_scalar_operand(nodes: dict[str, Any], node: Any) -> float | None:
    """Returns the second input of a binary operation if it is a constant float scalar."""
    tensor = _get_constant(_get_input(nodes, node, 1))
    if tensor is None or tensor.dtype != messages.DT_FLOAT or tensor.tensor_shape.dim:
        return None
    return tensor.float_val[0] if tensor.float_val else 0.0
