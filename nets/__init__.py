"""Networks and their training, behind `shoehorn train`, `plan`, `eval`, `predict` and `nets`."""
