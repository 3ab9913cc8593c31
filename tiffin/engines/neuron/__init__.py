"""Runs models on AWS Inferentia2 with optimum-neuron, whose models take CPU tensors of one fixed shape."""
