import pytest
import tensorflow as tf

from pipeline.training import xla_cache

pytestmark = pytest.mark.slow


def multiply_with_xla(factor):
    return xla_cache.compile_with_xla(lambda values: values * factor)(tf.ones(2)).numpy().tolist()


def test_only_an_identical_graph_without_captures_is_reused(monkeypatch):
    cached_functions = {}
    monkeypatch.setattr(xla_cache, "_concrete_functions", cached_functions)
    assert multiply_with_xla(2.0) == [2, 2]
    [first_function] = cached_functions.values()
    assert multiply_with_xla(2.0) == [2, 2]
    assert [function is first_function for function in cached_functions.values()] == [True]
    assert multiply_with_xla(3.0) == [3, 3]
    assert multiply_with_xla(tf.Variable(4.0)) == [4, 4]
    assert multiply_with_xla(tf.Variable(5.0)) == [5, 5]
    assert len(cached_functions) == 2
