"""Carries out a plan. The scheduler hands batches of units to an executor, whose workers do them.

A unit is "read these rows, convert them, write at this offset". Each is independent and repeatable.
"""

from .hessian import Hessian, LdlqRows
from .importance import choose_statistics
from .launcher import Launcher
from .scheduler import BARRIER, Scheduler
from .statistics import StatisticsCache
from .units import Unit, cut_units
from .written import written_weights
