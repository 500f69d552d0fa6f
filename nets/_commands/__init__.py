"""The command lines. `setup.cfg` names each as an entry point, and no other folder uses them."""
