"""pipeline.train on a CPU that is split into two logical devices."""

from pipeline import train
from pipeline.tasks.registry import parse_recipe
from roadcraft.cli import run_command
from roadcraft.tensorflow_setup import import_tensorflow

if __name__ == "__main__":
    import_tensorflow()
    import tensorflow as tf

    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    run_command(train.main, parse_recipe)
