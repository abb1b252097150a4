"""Reuses XLA's compiled functions in a process's later runs.

TensorFlow caches an executable by its function's name, and gives each trace a new name. A notebook or the dashboard
would therefore compile the same augmentation again for every run, which takes about two seconds.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import config as tf_config

_MAX_CACHED_FUNCTIONS = 8

# By serialized graph, structure of the arguments and outputs, and op determinism. The most recently used is last.
_concrete_functions: dict[tuple[bytes, str, bool], Any] = {}


def compile_with_xla(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `tf.function(jit_compile=True)`, but calls an earlier trace instead of a new one with an identical graph."""
    traced_function = tf.function(function, jit_compile=True, autograph=False)

    def call_function(*arguments: Any) -> Any:
        concrete_function = traced_function.get_concrete_function(*arguments)
        if not concrete_function.captured_inputs:  # Their values are not part of the graph.
            graph = concrete_function.graph.as_graph_def().SerializeToString(deterministic=True)
            key = (graph, str(concrete_function.function_type), tf_config.is_op_determinism_enabled())
            concrete_function = _concrete_functions.pop(key, concrete_function)
            _concrete_functions[key] = concrete_function
            if len(_concrete_functions) > _MAX_CACHED_FUNCTIONS:
                del _concrete_functions[next(iter(_concrete_functions))]
        return concrete_function(*arguments)

    return call_function
