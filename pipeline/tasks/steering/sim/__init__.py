"""Closed-loop driving without Unity: the replay of a recording, and the built-in track."""
