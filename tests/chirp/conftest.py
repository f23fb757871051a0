from tests.backends.slurm.conftest import slurm_bed  # noqa: F401
from tests.backends.ssh.conftest import new_server, unshared  # noqa: F401
from tests.run.conftest import project  # noqa: F401
