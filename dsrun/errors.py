"""The errors that dsrun raises. Each message names the cause and the fix."""


class DsrunError(Exception):
    """Base of every error that dsrun raises."""


class ConfigError(DsrunError, ValueError):
    """A config file, an option or an argument can't be used."""


class PipelineError(DsrunError):
    """The service can't give the same data as the pipeline gives locally."""


class ServiceUnavailableError(DsrunError):
    """The service, or a part of it, does not answer."""
