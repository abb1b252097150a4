"""Writes a single-file model, and verifies its outputs against those of its export."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.conversion.formats import Conversion
from pipeline.evaluation.exported_model import ExportedModel
from roadcraft.errors import UserError
from roadcraft.filesystem import validate_output_path, write_output

# A file may round a resized pixel differently from the export, if its value is exactly between two integers.
_RELATIVE_TOLERANCE = 0.01  # a fraction of the range of the export's output
_ABSOLUTE_TOLERANCE = 5e-4


class ConversionResult(NamedTuple):
    """Describes a written and verified model file.

    Attributes:
        output_name: The export's name of the file's first output.
        max_difference: The largest absolute difference from the export in that output, over the test images.
        labels_path: The file of class names, if the model has classes.
    """

    output_name: str
    max_difference: float
    labels_path: Path | None


def write_model_file(export: Path, conversion: Conversion, path: Path) -> ConversionResult:
    """Writes the `conversion` of `export` to `path`, and its labels and extra files beside it.

    A file that any of them replaces is kept as a backup.

    Raises:
        UserError: If the format cannot hold the model, or the file's outputs differ from the export's by more than
            the tolerance. No file is then changed.
    """
    extra_contents = {path.with_name(name): content for name, content in conversion.extra_files.items()}
    labels_path = path.with_suffix(".labels.txt") if conversion.labels else None
    if labels_path:
        text = "".join(" ".join(label.splitlines()) + "\n" for label in conversion.labels)
        extra_contents[labels_path] = text.encode(errors="replace")
    input_paths = list(export.rglob("*"))
    for extra_path in extra_contents:
        validate_output_path(extra_path, input_paths)
    export_outputs = ExportedModel(export).loaded_model.predict(conversion.encoded_test_images)

    max_differences = {}
    with write_output(path, input_paths) as staging_path:
        run_file = conversion.write_file(staging_path)
        actual, expected = conversion.align_outputs(run_file(conversion.test_pixels), export_outputs)
        for name, values in actual.items():
            differences = np.abs(values - expected[name]).reshape(len(values), -1).max(axis=1)
            max_differences[name] = float(differences.max())
            # The negated comparison also rejects NaN.
            if not differences.mean() <= _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * np.ptp(expected[name]):
                raise UserError(
                    f"{path} was not written: its {name} differs from the export's by {max_differences[name]:.2g}"
                )

    for extra_path, content in extra_contents.items():
        with write_output(extra_path, input_paths) as staging_path:
            staging_path.write_bytes(content)
    return ConversionResult(*next(iter(max_differences.items())), labels_path)
