"""The training loop and its checkpoints."""

import dataclasses
import functools

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

from pipeline.training.checkpoints import Checkpoint
from roadcraft.errors import UserError
from tests.pipeline.training.support import BrightnessTask, build_task, make_trainer, run_all_epochs
from tests.support import make_recipe

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def get_trained_trainer():
    """A function from a precision to a trainer that has run one epoch in it. Each precision trains once."""

    @functools.cache
    def train_one_epoch(precision):
        trainer = make_trainer(BrightnessTask(optimizer="muon"), precision)
        run_all_epochs(trainer)
        return trainer

    return train_one_epoch


def restore_from_file(trainer, path):
    trainer.restore_checkpoint(Checkpoint.from_bytes(path.read_bytes(), trainer.variables))


def test_resumed_run_matches_an_uninterrupted_one(tmp_path):
    flag_values = {"epochs": 2, "dropout": 0.2, "optimizer": "muon", "schedule": "cosine"}
    task = BrightnessTask(**flag_values, brightness=0.5, degrade=0.25)
    uninterrupted = make_trainer(task)
    epochs = uninterrupted.run_epochs(lambda step_count: None)
    next(epochs)
    uninterrupted.create_checkpoint().save(tmp_path / "latest.npz")
    next(epochs)

    resumed = make_trainer(task)
    restore_from_file(resumed, tmp_path / "latest.npz")
    assert len(run_all_epochs(resumed)) == 1
    assert resumed.history == uninterrupted.history


def test_training_stops_early_when_the_validation_loss_stalls():
    trainer = make_trainer(BrightnessTask(epochs=9, patience=2, learning_rate=0))
    assert len(run_all_epochs(trainer)) == 3
    assert trainer.best_epoch == 0


@pytest.mark.parametrize(
    ("saved_precision", "restored_precision"), [("float32", "mixed_float16"), ("mixed_float16", "float32")]
)
def test_checkpoint_names_its_variables_and_restores_in_another_precision(
    get_trained_trainer, tmp_path, saved_precision, restored_precision
):
    path = tmp_path / "latest.npz"
    saved = get_trained_trainer(saved_precision)
    saved.create_checkpoint().save(path)
    with np.load(path) as archive:
        assert archive["format"] == 2
        assert {"network/conv1/kernel", "network/conv1_norm/gamma", "optimizer/conv1_kernel_momentum"} < set(archive)
    assert len(saved.variables) == len(saved.network.variables) + len(saved.optimizer.variables)

    restored = make_trainer(saved.task, restored_precision)
    restore_from_file(restored, path)
    for name in saved.variables.keys() & restored.variables.keys():
        assert np.array_equal(saved.variables[name], restored.variables[name]), name


def test_format_1_checkpoint_with_a_loss_scale_is_migrated(get_trained_trainer, tmp_path):
    saved = get_trained_trainer("mixed_float16")
    arrays = {}
    for prefix, owner in (("network", saved.network), ("optimizer", saved.optimizer)):
        arrays |= {f"{prefix}/{index}": variable.numpy() for index, variable in enumerate(owner.variables)}
    np.savez(tmp_path / "latest.npz", format=1, history="[]", **arrays)

    restored = make_trainer(saved.task)
    restore_from_file(restored, tmp_path / "latest.npz")
    for name, variable in restored.variables.items():
        assert np.array_equal(saved.variables[name], variable), name


def test_checkpoint_of_another_network_is_rejected():
    checkpoint = make_trainer(BrightnessTask(widths=(4,))).create_checkpoint()
    with pytest.raises(UserError, match="has no network/conv1/kernel"):
        make_trainer(BrightnessTask(widths=(8,))).restore_checkpoint(checkpoint)


def list_ops_outside_xla(graph_def):
    """Returns (op name, dtype) pairs, without the functions that XLA compiles, for which it generates kernels."""
    functions = {function.signature.name: function for function in graph_def.library.function}
    pending_nodes = list(graph_def.node)
    ops = set()
    while pending_nodes:
        node = pending_nodes.pop()
        ops.add((node.op, node.attr["T"].type if "T" in node.attr else 0))
        for attribute in node.attr.values():
            if attribute.func.name and "_XlaMustCompile" not in functions[attribute.func.name].attr:
                pending_nodes += functions[attribute.func.name].node_def
    return ops


def has_kernel(op_name, dtype, device_types):
    for kernel in kernels.get_registered_kernels_for_op(op_name).kernel:
        dtype_constraints = [constraint for constraint in kernel.constraint if constraint.name == "T"]
        supports_dtype = all(dtype in constraint.allowed_values.list.type for constraint in dtype_constraints)
        if kernel.device_type in device_types and supports_dtype:
            return True
    return False


@pytest.mark.parametrize(
    ("task_name", "data_fixture", "flags"),
    [("steering", "laps", ["--nomeasure_rig", "--widths=4,4"]), ("signs", "shapes", ["--widths=4,4,4"])],
)
def test_gpu_training_step_runs_and_has_only_gpu_kernels(task_name, data_fixture, flags, request):
    data = (str(request.getfixturevalue(data_fixture)),)
    recipe = make_recipe(task_name, *flags, data=data, samples_per_epoch=16, batch_size=4)
    trainer = make_trainer(build_task(recipe), "mixed_float16")
    trainer.distribution = dataclasses.replace(trainer.distribution, device_type="GPU")
    train_step, make_dataset = trainer.make_step_and_dataset(0)
    train_step = tf.function(train_step, autograph=False)
    batch, random_values = next(iter(make_dataset()))
    assert batch.images.dtype == tf.uint8, "augmentation must be part of the step"

    initial_kernel = trainer.network.get_weights()[0]
    for _ in range(12):
        assert np.isfinite(train_step(batch, random_values))
    assert not np.array_equal(initial_kernel, trainer.network.get_weights()[0])

    if not has_kernel("Conv2D", tf.float16.as_datatype_enum, {"GPU"}):
        pytest.skip("this build of TensorFlow has no GPU kernels")
    ops = list_ops_outside_xla(train_step.get_concrete_function(batch, random_values).graph.as_graph_def())
    assert ("Conv2DBackpropFilter", tf.float16.as_datatype_enum) in ops
    assert not has_kernel("DecodeJpeg", 0, {"GPU", "DEFAULT"})
    assert [op for op in ops if op[0] != "Placeholder" and not has_kernel(*op, {"GPU", "DEFAULT"})] == []
