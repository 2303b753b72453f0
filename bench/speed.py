"""Times products and whole steps beside stock PyTorch. With no part, it gives a short summary."""

from harness import command

if __name__ == "__main__":
    command.run(
        __doc__,
        [
            "summary",
            "product",
            "step",
            "embeddings",
            "overhead",
            "variations",
            "density",
            "growth",
            "limits",
            "replay",
            "deferral_costs",
        ],
        defaults=["summary"],
    )
