"""The example's project and its only app."""
