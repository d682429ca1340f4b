"""The posterior of a running unit's hi and remaining life. docs/method/prognosis.md explains the model."""
