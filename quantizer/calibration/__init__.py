"""Measures a model on a small sample, one layer at a time: importance, sensitivity and Hessians."""

from .calibrator import Calibrator, given_measurements
