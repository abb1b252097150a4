"""Speed, accuracy and soak benchmarks, with their baselines. `make bench` runs them."""
