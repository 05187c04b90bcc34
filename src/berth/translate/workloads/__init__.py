"""How pods and their controllers become gangs."""
