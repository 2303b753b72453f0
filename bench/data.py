"""Times loading, operations on batches, and the mapping of labels to ids."""

from harness import command

if __name__ == "__main__":
    command.run(__doc__, ["loading", "operations", "ids"])
