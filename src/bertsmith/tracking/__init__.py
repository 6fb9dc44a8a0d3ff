"""--track: a copy of a run's metrics in TensorBoard, Comet or MLflow."""
