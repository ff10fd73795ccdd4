"""What became of an offloaded loader."""

from dsrun.frameworks.pytorch.trainer.offload import switch


def meter_of(loader):
    return switch._offloaded[id(loader)].service.meter


def share_of(loader):
    """Of its batches so far, those that the service has made."""
    meter = meter_of(loader)
    return (meter.by_service or 0) / meter.elements
