"""``python -m pyro_localw2`` is the command ``localw2``."""

from .command.main import main

if __name__ == "__main__":
    main(prog_name="localw2")
