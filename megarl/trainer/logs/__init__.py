"""A run's logs: the run folder, metrics, samples, profiles, TensorBoard, Weights & Biases and Prometheus."""
