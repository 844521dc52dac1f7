"""The pieces from which Lark grammars are written: rules, the values of a schema, and tool calls."""
