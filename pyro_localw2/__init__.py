"""Learn how the parameters of a dynamical system vary between subjects."""

from .data import *
from .dynamics import *
from .transport import *
from .infer import *
