"""Utilities that every other package uses: errors, flags, signals, concurrency, files, images and video."""

from roadcraft.imports import reserve_package_names

reserve_package_names()
