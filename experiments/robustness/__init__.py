"""What a run does when it is killed, and when its rewards are slow."""

import os

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
