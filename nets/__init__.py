"""Networks and their training, behind `shoehorn train` and `shoehorn plan`."""
