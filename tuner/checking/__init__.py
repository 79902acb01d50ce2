"""Decides whether a kernel is right. Tuning uses it for every trial, and serving under TUNER_VERIFY."""
