"""Times inference in each runtime that a model can be exported to, and with the int8 layer."""

from harness import command

if __name__ == "__main__":
    command.run(__doc__, ["runtimes", "int8"])
