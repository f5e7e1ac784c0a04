"""The five services, their config, and the command line that starts them."""
