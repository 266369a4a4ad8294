"""What warm-up learns: the step size and the metric, for each chain or for an ensemble."""
