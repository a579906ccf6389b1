"""With this folder on PYTHONPATH, every Python process finds the lying driver in place of the real one."""

import lying_driver

lying_driver.install()
