"""Facts about a loopy kernel: its domains, loops, statements and storage."""
