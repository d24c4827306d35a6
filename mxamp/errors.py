"""The exceptions that mxamp raises. A bad argument is a plain ValueError or TypeError."""


class AmpError(Exception):
    """Base of mxamp's errors: a call in the wrong order, or a set-up that cannot be made safe."""


class DivergenceError(AmpError):
    """Too many steps in a row were skipped. The model is still the last good one."""


class ModelFileError(AmpError):
    """A model or state file is missing, damaged or belongs to another model."""
