"""Worker processes, and the services that build and run candidates in them."""
