"""The stages of gpu_check.sh."""
