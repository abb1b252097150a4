"""Converts a steering export to a single file. Importing it does not import TensorFlow."""

from pipeline.conversion.formats import Conversion, ConversionRequest, Converter, FileFormat, FileOutputs
from roadcraft.errors import UserError
from roadcraft.tensorflow_setup import import_tensorflow
from serving.card import CAR_MODEL_NAME, SteeringCard, narrow_card


def _get_file_outputs(request: ConversionRequest) -> FileOutputs:
    from pipeline.tasks.steering.outputs import SteeringHead

    return FileOutputs(SteeringHead.from_card(narrow_card(request.card, SteeringCard)).compute_outputs)


def _convert_network(request: ConversionRequest) -> Conversion:
    import_tensorflow()
    from pipeline.conversion.network_files import build_network_conversion

    return build_network_conversion(request, _get_file_outputs(request))


def _convert_pilot(request: ConversionRequest) -> Conversion:
    """Without `request.force`, rejects a model that must not drive a model car."""
    card = narrow_card(request.card, SteeringCard)
    if not card.is_on_board and not request.force:
        raise UserError(
            f"{request.export} is a simulator's model, so no pilot was written. Give --model=exports/{CAR_MODEL_NAME}, "
            "where training on a model car's data publishes, or --force"
        )
    if card.status == "bad" and not request.force:
        raise UserError(
            f"the verdict on {request.export} is that it will not drive, so no pilot was written. Train on more data, "
            "or give --force"
        )
    import_tensorflow()
    from pipeline.conversion.network_files import build_pilot_conversion

    # The car receives its steering in the sign convention of the tub that it recorded.
    return build_pilot_conversion(request, _get_file_outputs(request), 1 if card.full_scale > 0 else -1)


CONVERTERS: dict[FileFormat, Converter] = {
    "keras": _convert_network,
    "tflite": _convert_network,
    "donkeycar": _convert_pilot,
}
