"""Support for other libraries, with a package for each."""
