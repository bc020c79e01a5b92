"""Training, scoring and predicting with any model, and the runs that training saves."""
