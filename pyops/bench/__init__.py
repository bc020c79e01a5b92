"""The benchmark behind `pyops bench` and `bench/`. It needs the `bench` extra."""
