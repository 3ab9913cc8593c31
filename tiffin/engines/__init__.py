"""What runs tensors."""
