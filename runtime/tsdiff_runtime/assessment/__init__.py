"""Score real readings against a model's training data. docs/method/assessment.md explains the method."""
