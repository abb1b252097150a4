"""The subset of TensorFlow's protobuf messages that the clients and the card migration need.

The official stubs import all of TensorFlow. These messages have the official field numbers and a separate descriptor
pool, so one process can use both.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Values of TensorFlow's DataType enum.
DT_FLOAT = 1
DT_STRING = 7
DT_INT64 = 9

# Each message's fields, as (name, field number, type, is repeated). On the wire, a map is a repeated key-value message.
_MESSAGE_FIELDS = {
    "Int64Value": [("value", 1, "int64", False)],
    "ModelSpec": [
        ("name", 1, "string", False),
        ("version", 2, "Int64Value", False),
        ("signature_name", 3, "string", False),
    ],
    "Dimension": [("size", 1, "int64", False)],
    "TensorShape": [("dim", 2, "Dimension", True)],
    "Tensor": [
        ("dtype", 1, "int32", False),
        ("tensor_shape", 2, "TensorShape", False),
        ("tensor_content", 4, "bytes", False),
        ("float_val", 5, "float", True),
        ("string_val", 8, "bytes", True),
        ("int64_val", 10, "int64", True),
    ],
    "NamedTensor": [("key", 1, "string", False), ("value", 2, "Tensor", False)],
    "PredictRequest": [("model_spec", 1, "ModelSpec", False), ("inputs", 2, "NamedTensor", True)],
    "PredictResponse": [("outputs", 1, "NamedTensor", True), ("model_spec", 2, "ModelSpec", False)],
    # The path from a SavedModel to the constants in its functions.
    "AttrValue": [("tensor", 8, "Tensor", False)],
    "NamedAttrValue": [("key", 1, "string", False), ("value", 2, "AttrValue", False)],
    "NodeDef": [
        ("name", 1, "string", False),
        ("op", 2, "string", False),
        ("input", 3, "string", True),
        ("attr", 5, "NamedAttrValue", True),
    ],
    "FunctionDef": [("node_def", 3, "NodeDef", True)],
    "FunctionDefLibrary": [("function", 1, "FunctionDef", True)],
    "GraphDef": [("library", 2, "FunctionDefLibrary", False)],
    "MetaGraphDef": [("graph_def", 2, "GraphDef", False)],
    "SavedModel": [("meta_graphs", 2, "MetaGraphDef", True)],
}


def _build_message_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="roadcraft.proto", package="roadcraft", syntax="proto3")
    for message_name, fields in _MESSAGE_FIELDS.items():
        message = file.message_type.add(name=message_name)
        for field_name, field_number, field_type, is_repeated in fields:
            if field_type in _MESSAGE_FIELDS:
                type_arguments = {"type_name": f".roadcraft.{field_type}"}
            else:
                type_arguments = {"type": f"TYPE_{field_type.upper()}"}
            label = "LABEL_REPEATED" if is_repeated else "LABEL_OPTIONAL"
            message.field.add(name=field_name, number=field_number, label=label, **type_arguments)
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_MESSAGE_CLASSES = _build_message_classes()
PredictRequest = _MESSAGE_CLASSES["roadcraft.PredictRequest"]
PredictResponse = _MESSAGE_CLASSES["roadcraft.PredictResponse"]
SavedModel = _MESSAGE_CLASSES["roadcraft.SavedModel"]
