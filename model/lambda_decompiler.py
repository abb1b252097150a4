"""Decompiles the marshalled function of a Keras Lambda layer into a list of named calls.

Nothing is unmarshalled by Python, imported or executed: the result is data, and a function that branches or loops
is rejected. A file does not state its version of Python, so each known instruction set is tried.
"""

import base64
import io
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_MAX_BYTECODE_LENGTH = 4096
# A code object's type code and argument count, then 3 to 5 more integers, up to the type code of its instructions.
_CODE_HEADER_PATTERN = re.compile(rb"([c\xe3])(.)\0\0\0(?:.{4}){3,5}?(?=[s\xf3])", re.DOTALL)
_MARSHAL_REFERENCE_FLAG = 0x80
_MARSHAL_SINGLETONS = {"N": None, "T": True, "F": False, ".": Ellipsis}
# The operators by BINARY_OP's argument. Their in-place variants follow at this offset.
_BINARY_OPERATORS = {0: "add", 5: "multiply", 8: "pow", 10: "subtract", 11: "truediv"}
_IN_PLACE_OFFSET = 13


class UnsupportedFunctionError(ValueError):
    """The function cannot be decompiled. The message completes "the function ..."."""


@dataclass(frozen=True)
class Name:
    """A dotted global or imported name, such as `tf.image.resize`."""

    path: str


@dataclass(frozen=True)
class Value:
    """The function's input if `index` is 0, and otherwise the result of call number `index`."""

    index: int


@dataclass(frozen=True)
class Call:
    """A call whose arguments are constants, `Name`s, `Value`s, or flat tuples of them. Operators are calls too."""

    function_name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any] = field(default_factory=dict)


class _InstructionSet(NamedTuple):
    """The supported opcodes of some versions of Python, by the name of the action that `_Decompiler` takes."""

    opcodes: dict[str, tuple[int, ...]]
    is_wordcode: bool = True
    excluded_pattern: bytes | None = None  # matches the bytecode of another version that has the same opcodes


_COMMON_OPCODES: dict[str, tuple[int, ...]] = {
    "pop": (1,),
    "negative": (11,),
    "getitem": (25,),
    "return": (83,),
    "load_constant": (100,),
    "build_tuple": (102, 103),
    "import_name": (108,),
    "import_from": (109,),
    "load_local": (124,),
    "store_local": (125,),
    "build_slice": (133,),
    "extend_list": (162,),
}
_OPCODES_3_5 = _COMMON_OPCODES | {
    "no_op": (9,),
    "pow": (19, 67),
    "multiply": (20, 57),
    "truediv": (21, 27, 29, 58),
    "add": (23, 55),
    "subtract": (24, 56),
    "load_attribute": (106, 160),
    "load_global": (116,),
    "call": (131, 161),
    "load_closure": (136,),
}
_OPCODES_3_11 = _COMMON_OPCODES | {
    "no_op": (0, 2, 9, 149, 151, 166),
    "load_attribute": (106, 160),
    "load_shifted_global": (116,),
    "binary_op": (122,),
    "load_local": (124, 137),
    "call": (171,),
    "set_keywords": (172,),
}
_OPCODES_3_12 = _OPCODES_3_11 | {
    "no_op": (0, 2, 9, 149, 151),
    "binary_slice": (26,),
    "load_attribute": (),
    "load_shifted_attribute": (106,),
}
_OPCODES_3_13: dict[str, tuple[int, ...]] = {
    "no_op": (0, 30, 34, 62, 149),
    "binary_slice": (4,),
    "getitem": (5,),
    "pop": (32,),
    "return": (36,),
    "negative": (42,),
    "binary_op": (45,),
    "build_tuple": (47, 52),
    "build_slice": (50,),
    "call": (53,),
    "call_with_keywords": (57,),
    "import_from": (74,),
    "import_name": (75,),
    "extend_list": (81,),
    "load_shifted_attribute": (82,),
    "load_constant": (83,),
    "load_local": (84, 85),
    "load_two_locals": (88,),
    "load_shifted_global": (91,),
    "store_local": (110,),
    "store_and_load_local": (111,),
}
_INSTRUCTION_SETS = (
    _InstructionSet(_OPCODES_3_5 | {"call_with_keywords": (141,)}),  # 3.6 to 3.10
    _InstructionSet(_OPCODES_3_5, is_wordcode=False),  # 2.7 to 3.5
    _InstructionSet(_OPCODES_3_12, excluded_pattern=rb"(?s)(..)*t.\0{10}"),  # 3.11's longer cache after LOAD_GLOBAL
    _InstructionSet(_OPCODES_3_11),
    _InstructionSet(_OPCODES_3_13),
)


class _CodeObject(NamedTuple):
    argument_count: int
    bytecode: bytes
    constants: tuple[Any, ...]
    names: tuple[str, ...]
    local_names: tuple[str, ...]  # From Python 3.11, the closure's names follow.


def decompile_lambda(
    serialized_code: str,
    defaults: Sequence[Any] = (),
    closure: Sequence[Any] = (),
    arguments: Mapping[str, Any] | None = None,
) -> list[Call]:
    """Returns the calls that a function makes on its first argument. The last call gives its result.

    Args:
        serialized_code: The marshalled code object, as base64 or as text with one character for each byte.
        defaults: The default values of its last parameters.
        closure: The values of its free variables.
        arguments: The keyword arguments that the layer passes to it.

    Raises:
        UnsupportedFunctionError: If the function is more than a sequence of calls, operators and assignments.
    """
    try:
        code = _read_code_object(serialized_code)
        parameter_names = code.local_names[: code.argument_count]
        parameters = dict(zip(reversed(parameter_names), reversed(defaults), strict=False))
        parameters |= {**(arguments or {}), parameter_names[0]: Value(0)}
        variables = {index: parameters[name] for index, name in enumerate(parameter_names) if name in parameters}
        for instruction_set in _INSTRUCTION_SETS:
            if instruction_set.excluded_pattern and re.match(instruction_set.excluded_pattern, code.bytecode):
                continue
            instructions = list(_decode_instructions(code.bytecode, instruction_set))
            if all(action for action, _ in instructions):
                return _Decompiler(code, variables, closure).decompile(instructions)
    except (LookupError, TypeError, AttributeError, RecursionError, struct.error):
        pass  # The code object is malformed, or has a type of constant that `_MarshalReader` does not read.
    raise UnsupportedFunctionError("is more than a sequence of calls and arithmetic, or is from an unknown Python")


class _MarshalReader:
    """Reads numbers, strings and tuples in the `marshal` format, and raises LookupError for any other type."""

    def __init__(self, content: bytes, references: list[Any]) -> None:
        self._stream = io.BytesIO(content)
        self._references = references
        self._interned_strings: list[str] = []  # Python 2 refers to these instead.

    def read_object(self) -> Any:
        type_code = self._read_struct("B")
        reference_index = len(self._references)
        if type_code & _MARSHAL_REFERENCE_FLAG:
            self._references.append(None)
        value = self._read_value(chr(type_code & ~_MARSHAL_REFERENCE_FLAG))
        if type_code & _MARSHAL_REFERENCE_FLAG:
            self._references[reference_index] = value
        return value

    def _read_value(self, type_code: str) -> Any:
        if type_code in "ig":
            return self._read_struct("<i" if type_code == "i" else "<d")
        if type_code in "rR":
            return (self._references if type_code == "r" else self._interned_strings)[self._read_struct("<I")]
        if type_code in "()":
            return tuple(self.read_object() for _ in range(self._read_struct("<I" if type_code == "(" else "B")))
        if type_code in "stuaAzZ":
            text = self._stream.read(self._read_struct("B" if type_code in "zZ" else "<I")).decode("latin-1")
            if type_code == "t":
                self._interned_strings.append(text)
            return text
        return _MARSHAL_SINGLETONS[type_code]

    def _read_struct(self, layout: str) -> Any:
        return struct.unpack(layout, self._stream.read(struct.calcsize(layout)))[0]


def _read_code_object(serialized_code: str) -> _CodeObject:
    if re.fullmatch(r"(?:[A-Za-z0-9+/=]{4})+", serialized_code.replace("\n", "")):
        content = base64.b64decode(serialized_code)
    else:
        content = serialized_code.encode("raw_unicode_escape")
    header = _CODE_HEADER_PATTERN.match(content)
    if not header:
        raise UnsupportedFunctionError("is not stored in the file")
    reader = _MarshalReader(content[header.end() :], references=[None] if header[1] != b"c" else [])
    bytecode = reader.read_object().encode("latin-1")
    if len(bytecode) > _MAX_BYTECODE_LENGTH:
        raise UnsupportedFunctionError(f"has over {_MAX_BYTECODE_LENGTH} bytes of instructions")
    return _CodeObject(ord(header[2]), bytecode, reader.read_object(), reader.read_object(), reader.read_object())


def _decode_instructions(bytecode: bytes, instruction_set: _InstructionSet) -> Iterator[tuple[str | None, int]]:
    """Yields each instruction's action, or None for an unsupported opcode, and its argument."""
    actions = {opcode: action for action, opcodes in instruction_set.opcodes.items() for opcode in opcodes}
    # Before wordcode, opcodes from 90 had an argument of two bytes and the others had none.
    pattern = rb"(.)(.)" if instruction_set.is_wordcode else rb"(.)((?<=[\x5a-\xff])..|)"
    for opcode, argument in re.findall(pattern, bytecode, re.DOTALL):
        yield actions.get(ord(opcode)), int.from_bytes(argument, "little")


class _Decompiler:
    """Tracks which expression each stack slot and local variable holds, and records the calls."""

    def __init__(self, code: _CodeObject, variables: dict[int, Any], closure: Sequence[Any]) -> None:
        self._code = code
        self._variables = variables
        self._closure = closure
        self._stack: list[Any] = []
        self._keywords: Sequence[str] = ()
        self._calls: list[Call] = []

    def decompile(self, instructions: Sequence[tuple[str | None, int]]) -> list[Call]:
        for action, argument in instructions:
            if action == "return":
                break
            self._stack += self._apply_instruction(action, argument)
        self._record_call("identity", self._pop_values(1))
        return self._calls

    def _apply_instruction(self, action: str | None, argument: int) -> list[Any]:
        """Pops the instruction's operands, and returns the expressions that it pushes."""
        match action:
            case "load_constant":
                return [self._code.constants[argument]]
            case "load_closure":
                return [self._closure[argument]]
            case "load_local":
                return [self._get_local(argument)]
            case "load_two_locals":
                return [self._get_local(index) for index in divmod(argument, 16)]
            case "store_local":
                self._variables[argument] = self._stack.pop()
            case "store_and_load_local":
                self._variables[argument >> 4] = self._stack.pop()
                return [self._get_local(argument & 15)]
            case "load_global" | "load_shifted_global":
                return [Name(self._code.names[argument >> (action != "load_global")])]
            case "load_attribute" | "load_shifted_attribute":
                return [self._get_attribute(self._stack.pop(), argument >> (action != "load_attribute"))]
            case "import_name":
                _, imported_names = self._pop_values(2)
                path = self._code.names[argument]
                return [Name(path if imported_names else path.partition(".")[0])]
            case "import_from":
                return [self._get_attribute(self._stack[-1], argument)]
            case "pop":
                self._stack.pop()
            case "build_tuple":
                return [tuple(self._pop_values(argument))]
            case "extend_list":
                empty_list, items = self._pop_values(2)
                return [(*empty_list, *items)[:_MAX_BYTECODE_LENGTH]]
            case "build_slice":
                return [self._record_call("slice", self._pop_values(argument))]
            case "binary_slice":
                bounds = self._record_call("slice", self._pop_values(2))
                return [self._record_call("getitem", [self._stack.pop(), bounds])]
            case "negative":
                return [self._record_call("negative", self._pop_values(1))]
            case "add" | "subtract" | "multiply" | "truediv" | "pow" | "getitem":
                return [self._record_call(action, self._pop_values(2))]
            case "binary_op":
                return [self._record_call(_BINARY_OPERATORS[argument % _IN_PLACE_OFFSET], self._pop_values(2))]
            case "set_keywords":
                self._keywords = self._code.constants[argument]
            case "call_with_keywords":
                self._keywords = self._stack.pop()
                return [self._pop_call(argument)]
            case "call":
                return [self._pop_call(argument)]
        return []

    def _pop_values(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _get_local(self, index: int) -> Any:
        if index in self._variables:
            return self._variables[index]
        return self._closure[index - len(self._code.local_names)]

    def _get_attribute(self, owner: Any, name_index: int) -> Name:
        attribute = self._code.names[name_index]
        if not isinstance(owner, Name):
            raise UnsupportedFunctionError(f"uses the attribute {attribute!r} of a value")
        return Name(f"{owner.path}.{attribute}")

    def _pop_call(self, argument: int) -> Value:
        # Up to Python 3.5, the argument's high byte counts pairs of a keyword and a value.
        pair_count, argument_count = divmod(argument, 256)
        pairs = self._pop_values(2 * pair_count)
        keywords = [*self._keywords, *pairs[::2]]
        values = [*self._pop_values(len(self._keywords)), *pairs[1::2]]
        function, *args = self._pop_values(1 + argument_count - len(self._keywords))
        self._keywords = ()
        return self._record_call(function.path, args, dict(zip(keywords, values, strict=True)))

    def _record_call(self, function_name: str, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> Value:
        self._calls.append(Call(function_name, args, kwargs or {}))
        return Value(len(self._calls))
