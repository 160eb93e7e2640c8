"""What a run reports: metrics, TensorBoard, wandb, the terminal and videos."""
