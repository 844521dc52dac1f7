"""One module for each family in `model_types.FAMILIES`, with `build(load: Loader) -> Model`."""
