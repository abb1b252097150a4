"""The learning rate schedules and the optimizers' updates."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

from pipeline.recipe import OptimizationConfig
from pipeline.training.optimizers import RecipeSchedule, apply_gradients, build_optimizer


def compute_first_update(gradient, variable_name="kernel", **config_values):
    """Returns the change that one step at learning rate 0.1 makes to a variable of ones."""
    variable = keras.Variable(np.ones_like(gradient), name=variable_name)
    optimizer = build_optimizer(OptimizationConfig(learning_rate=0.1, **config_values), 1, "float32")
    optimizer.apply([tf.constant(gradient)], [variable])
    return variable.numpy() - 1


def test_step_schedule_divides_by_ten():
    config = OptimizationConfig(learning_rate=0.01, schedule="step", step_epochs=10)
    schedule = RecipeSchedule(config, steps_per_epoch=5)
    assert [float(schedule(step)) for step in (0, 49, 50, 100)] == pytest.approx([0.01, 0.01, 0.001, 0.0001])


def test_cosine_schedule_warms_up_and_decays_to_zero():
    config = OptimizationConfig(learning_rate=0.01, schedule="cosine", epochs=10)
    rates = RecipeSchedule(config, steps_per_epoch=100)(tf.range(1000)).numpy()
    assert rates[[0, 60, 120, 560, 999]] == pytest.approx([0, 0.005, 0.01, 0.005, 0], abs=1e-4)


def test_rate_decay_halves_the_rate_after_its_reciprocal_in_steps():
    schedule = RecipeSchedule(OptimizationConfig(learning_rate=0.01, rate_decay=0.001), steps_per_epoch=1)
    assert float(schedule(1000)) == pytest.approx(0.005)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_first_adam_update_has_the_magnitude_of_the_learning_rate(optimizer):
    assert compute_first_update(np.float32([5, -0.1]), optimizer=optimizer) == pytest.approx([-0.1, 0.1], rel=1e-3)


def test_sgd_uses_nesterov_momentum():
    assert compute_first_update(np.float32([2]), optimizer="sgd", momentum=0.5) == pytest.approx([-0.3])


@pytest.mark.parametrize(("variable_name", "expected"), [("kernel", -0.05), ("bias", 0), ("gamma", 0), ("beta", 0)])
def test_weight_decay_applies_only_to_kernels(variable_name, expected):
    assert compute_first_update(np.float32([0]), variable_name, weight_decay=0.5) == pytest.approx([expected])


def test_muon_update_of_a_convolution_is_a_well_conditioned_descent_direction():
    gradient = np.float32(np.random.default_rng(0).normal(size=(3, 3, 4, 4)) * [1, 2, 5, 20])
    update = compute_first_update(gradient, optimizer="muon")
    singular_values = np.linalg.svd(update.reshape(-1, 4), compute_uv=False)
    assert singular_values.max() < 2 * singular_values.min()
    assert (update * gradient).sum(axis=(0, 1, 2)).max() < 0


@pytest.mark.slow
def test_graph_of_a_training_step_is_freed():
    variable = keras.Variable([1.0])
    optimizer = keras.optimizers.SGD()
    optimizer.build([variable])
    step = tf.function(lambda: apply_gradients(optimizer, [tf.ones(1)], [variable]), autograph=False)
    graph_reference = weakref.ref(step.get_concrete_function().graph)
    step()
    del step
    gc.collect()
    assert variable.numpy() < 1
    assert graph_reference() is None
