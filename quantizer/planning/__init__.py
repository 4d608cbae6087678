"""From headers and options to every output tensor's scheme, file and offset."""

from .choices import wanted_tables
from .conversion import decode_tasks
from .experts import spell
from .plan import Plan, make_plan
from .recipes import FITTED, Recipe, all_recipes, get_recipe
from .tasks import SHAPE, Convert, Copy, Shard, Slot, Task, copy_of, place
from .unquantized import unquantized_shares
