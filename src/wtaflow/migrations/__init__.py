"""All code that only reads or recognises what an earlier release stored, in a module for each format."""
