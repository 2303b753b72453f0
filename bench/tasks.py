"""Trains whole models beside the usual ways, and compares their time and what they learn."""

from harness import command

if __name__ == "__main__":
    command.run(__doc__, ["text", "sampled", "logistic", "estimators", "deferral_error"])
