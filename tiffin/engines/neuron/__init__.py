"""AWS Inferentia2, through optimum-neuron. Its models take tensors in the CPU's memory, of one fixed shape."""
