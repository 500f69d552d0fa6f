"""Networks and training: `shoehorn train`, `plan`, `eval`, `predict`, `nets` and `detect`."""
