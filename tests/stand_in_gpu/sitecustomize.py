"""With this folder on PYTHONPATH, every Python process finds the stand-in in place of NVIDIA's driver."""

import stand_in_driver

stand_in_driver.install()
