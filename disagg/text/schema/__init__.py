"""JSON Schemas: what their keywords say, and whether a value satisfies them."""
