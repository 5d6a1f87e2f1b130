"""Every private torch API that safeops uses, by topic. docs/torch-internals.md gives the reason for each."""

# ruff: noqa: F403
from safeops._torch_internals.autograd import *
from safeops._torch_internals.compiler import *
from safeops._torch_internals.dispatcher import *
from safeops._torch_internals.loaders import *
from safeops._torch_internals.modules import *
from safeops._torch_internals.processes import *
from safeops._torch_internals.tensors import *
from safeops._torch_internals.training import *
