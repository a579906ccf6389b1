"""Winners as files that need no Loopwright: device source, a Python module or a C header."""
