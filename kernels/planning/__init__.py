"""What recipes share: sizing blocks and tiles for a device, and deriving recipes from a kernel's structure."""
