"""Measures a model on a small sample, one layer at a time: importance, gradients, Hessians and corrections."""

from .calibrator import Calibrator, given_measurements
from .cost import calibration_cost
