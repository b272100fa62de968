"""`python -m graphpass`."""

import importlib

importlib.import_module("graphpass.cli.main").main()
