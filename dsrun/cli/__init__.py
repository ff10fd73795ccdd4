"""Click commands: parse, build a frozen spec, call one function."""
