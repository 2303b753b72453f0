"""Times a step on two ranks of this computer, replicated and sharded. Linux only."""

from harness import command

if __name__ == "__main__":
    command.run(__doc__, ["ranks", "sharded"])
