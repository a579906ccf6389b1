"""What an exported module raises, in place of Loopwright's own errors of these names."""


class InputError(TypeError, ValueError):
    """A call that cannot be run as given."""


class Rejected(ValueError):
    """A variant that is beyond a limit of the device."""


class BuildError(RuntimeError):
    """The compiler is missing, or refused the code."""


class DeviceError(RuntimeError):
    """A device that is missing, broken or out of memory."""


class DeviceLost(DeviceError):
    """A fault after which the device cannot be used again in this process."""


UnknownSize, OutOfMemory, OutOfResources = InputError, DeviceError, DeviceError
