"""The account enrichment that `orchestrator demo` runs. `app.py` is the part to copy."""
