from . import _native as _native
