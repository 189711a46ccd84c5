"""MLflow and Weights & Biases. Their libraries run in processes of their own, never in a rank."""
