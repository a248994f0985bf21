"""Every use of a private name of torch or TorchRec. Look here first when a new release breaks something."""

from flowtt_torchrec.internals.for_graphs import *  # noqa: F403
from flowtt_torchrec.internals.of_modules import *  # noqa: F403
from flowtt_torchrec.internals.of_torch import *  # noqa: F403
from flowtt_torchrec.internals.of_torchrec import *  # noqa: F403
