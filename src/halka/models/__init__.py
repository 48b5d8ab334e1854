"""Loading and describing models: one module for each place that a model comes from."""
