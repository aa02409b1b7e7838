"""Entry points for the hosts and the command line. They import little until enabled."""
