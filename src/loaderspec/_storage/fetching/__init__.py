"""The program that talks to stores. `client.py` runs this folder, and nothing imports it."""
