"""What runs the batches of a Keras model under `guard`."""
