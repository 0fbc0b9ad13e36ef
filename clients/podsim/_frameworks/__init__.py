"""What PyTorch and TensorFlow need of podsim. It imports neither unless the user has."""
