"""The command line. Each command parses its options into a frozen spec, and calls one function."""
