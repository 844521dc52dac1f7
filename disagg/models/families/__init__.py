"""One module a family, each with `build(load: Loader) -> Model`. `config.FAMILIES` lists them."""
