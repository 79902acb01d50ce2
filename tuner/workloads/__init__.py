"""Workloads, the operators that they name, and the templates that can take them."""
