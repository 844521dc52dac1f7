"""Models: configs, weights, shared layers and one file a family. `config` alone needs no torch."""
