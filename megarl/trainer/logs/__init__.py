"""A run's logs: the run folder, metrics, samples, profiles, TensorBoard, experiment trackers and Prometheus."""
