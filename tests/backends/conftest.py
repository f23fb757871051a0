import pytest


@pytest.fixture(autouse=True)
def patient_backends(monkeypatch):
    """On a busy machine these short waits of the backends would run out, and change what happens to a launch."""
    for name in (
        "batch.dispatcher._WINDING_UP_SECONDS",
        "batch.packing.group.STALE_SECONDS",
        "htcondor.backend._LAG_SECONDS",
        "pools.host.STALE_SECONDS",
        "pools.pool_set._GATHER_SECONDS",
    ):
        monkeypatch.setattr(f"dagman._backends.{name}", 60)
